"""`nearkin compile`: compile and cache every kernel."""

from nearkin._cli.terminal import print_paragraph
from nearkin._runtime import progress


def run_compile() -> None:
    """Compile the kernels now, so that no later command waits for them.

    Run it once after installing, or while building an image, on the kind of processor that will use them.
    """
    from nearkin._cli import warmup

    jobs = list(warmup.iter_warmup_jobs())
    with progress.report_progress("Compiling every kernel", len(jobs)) as advance_progress:
        for job in jobs:
            warmup.run_warmup_job(job)
            advance_progress(1)
    print_paragraph("The kernels are compiled.")
