"""Thread pools for model computations. Slow jobs have their own pool, so that small requests never wait for them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class AsyncExecutor(ThreadPoolExecutor):
    """A thread pool whose jobs can be awaited."""

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function(*arguments)` in this pool and return its result, without blocking the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self, function, *arguments)


SMALL_REQUESTS = AsyncExecutor(2, "quick")  # API requests with few rows and no filter
# page rendering, and small API requests with a filter, which may need calibration
INTERACTIVE = AsyncExecutor(2, "interactive")
BATCH = AsyncExecutor(2, "long")  # large API requests, uploads and reports
