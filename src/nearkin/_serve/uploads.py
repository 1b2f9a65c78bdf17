"""Uploaded files, which are stored under random names."""

import secrets
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Self

from fastapi import Request

from nearkin._serve.limits import MAX_UPLOAD_BYTES, iter_body_chunks
from nearkin._text.formatting import escape_control_characters


@dataclass(frozen=True)
class Upload:
    """An uploaded file. `path` is its temporary location, and `name` is the client's file name, used in messages."""

    path: Path
    name: str

    @classmethod
    async def from_request(cls, request: Request, directory: Path) -> Self:
        """Stream the request body to a new file in `directory`. The `name` query parameter gives its display name.

        Raises HTTP 413 above `MAX_UPLOAD_BYTES`. The file is deleted if the upload fails.
        """
        name = escape_control_characters(PureWindowsPath(request.query_params.get("name", "")).name[:200]) or "table"
        upload = cls(directory / secrets.token_hex(8), name)
        try:
            with open(upload.path, "xb") as file:
                async for chunk in iter_body_chunks(request, MAX_UPLOAD_BYTES):
                    file.write(chunk)
        except BaseException:
            upload.delete_file()
            raise
        return upload

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return PureWindowsPath(self.name).stem

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)
