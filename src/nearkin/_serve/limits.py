"""The size limits of one request, which docs/serve.md documents."""

from collections.abc import AsyncIterator

from fastapi import HTTPException, Request

MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 256 << 20
MAX_SIGN_IN_BYTES = 64 << 10
MAX_PREDICT_ROWS = 100_000
MAX_EXPLAIN_ROWS = 200
MAX_EXPLAIN_NEIGHBORS = 50_000  # in one response
MAX_EXPLAIN_VALUES = 2_000_000  # neighbors * (columns + classes) in one response
MAX_PROBABILITIES = 5_000_000  # rows * classes in one request
MAX_REASONS = 500_000  # rows * reasons in one request


async def iter_body_chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield the request body in chunks, and raise HTTP 413 if it exceeds `max_bytes`.

    Content-Length is checked before anything is read, and the running total is checked after each chunk.
    """
    error_message = (
        f"This is larger than the limit of {max_bytes >> 20} MB. Send it in parts, or use the nearkin command."
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, error_message)
    byte_count = 0
    async for chunk in request.stream():
        if (byte_count := byte_count + len(chunk)) > max_bytes:
            raise HTTPException(413, error_message)
        yield chunk
