"""Parallel execution of independent fitting jobs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nearkin._runtime.parallel import map_in_pool, run_parallel_chunks
from nearkin._runtime.progress import report_progress

Result = TypeVar("Result")


def run_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Return the results of calling the independent `functions`, which start in order on the fit's threads."""
    return map_in_pool(lambda function: function(), functions)


def run_jobs(
    function: Callable[..., Result], job_arguments: Sequence[tuple], description: str, n_jobs: int | None
) -> list[Result]:
    """Return `[function(*arguments) for arguments in job_arguments]`, computed on up to `n_jobs` threads.

    Progress is reported under `description`. A job's result must not depend on `n_jobs`.
    """
    results: list[Any] = [None] * len(job_arguments)
    with report_progress(description, len(job_arguments)) as advance:

        def run_job(job_index: int, _: int) -> None:
            results[job_index] = function(*job_arguments[job_index])
            advance(1)

        run_parallel_chunks(run_job, len(job_arguments), 1, n_jobs)
    return results
