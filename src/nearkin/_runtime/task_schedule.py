"""Fork-join parallelism inside a kernel, for tasks too short to hand out through the GIL.

A schedule is a sequence of phases, each of independent tasks. Any number of threads call the same kernel, which claims
tasks through atomic counters:

    task = claim_task(schedule)
    while task >= 0:
        ...
        finish_task(schedule)
        task = claim_task(schedule)

A thread may join or leave at any time, so the tasks, and with them the results, do not depend on the thread count.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.extending import intrinsic

from nearkin._runtime.jit import jit_inline
from nearkin._runtime.parallel import resolve_thread_count, run_parallel_chunks

CLAIMED, FINISHED = 0, 16  # indices into `TaskSchedule.counters`, on separate cache lines
MAX_SPIN_COUNT = 1 << 18  # Some hundred microseconds. A longer wait suggests that the awaited thread is descheduled.


class TaskSchedule(NamedTuple):
    """Tasks numbered from 0, and the progress of one run through them."""

    phase_starts: np.ndarray  # (n_tasks,): the first task of each task's phase; all earlier ones must finish before it
    counters: np.ndarray  # the numbers of tasks CLAIMED and FINISHED

    @classmethod
    def from_phase_sizes(cls, phase_sizes: Sequence[int]) -> Self:
        """Return an unstarted schedule whose phases have `phase_sizes` tasks."""
        return cls(np.repeat(np.cumsum(phase_sizes) - phase_sizes, phase_sizes), np.zeros(2 * FINISHED, np.int64))


def run_schedule(run_tasks: Callable[[TaskSchedule], object], schedule: TaskSchedule, n_jobs: int | None) -> None:
    """Call the kernel `run_tasks(schedule)` on up to `n_jobs` threads, until every task has finished."""
    task_count, counters = len(schedule.phase_starts), schedule.counters

    def participate(*_: int) -> None:
        try:
            while counters[CLAIMED] < task_count:
                run_tasks(schedule)
                if counters[CLAIMED] < task_count:
                    time.sleep(0)  # Yield the core to the thread that is awaited.
        except BaseException:
            counters[CLAIMED] = 2 * task_count  # The other threads must not wait for an abandoned task.
            raise

    run_parallel_chunks(participate, resolve_thread_count(n_jobs), 1, n_jobs)


@jit_inline
def claim_task(schedule: TaskSchedule) -> int:
    """Claim and return the next task once its phase may start; -1 if none is left, or after MAX_SPIN_COUNT polls."""
    for _ in range(MAX_SPIN_COUNT):
        task = _load_atomically(schedule.counters, CLAIMED)
        if task >= len(schedule.phase_starts):
            break
        is_ready = _load_atomically(schedule.counters, FINISHED) >= schedule.phase_starts[task]
        if is_ready and _increment_if_equal(schedule.counters, CLAIMED, task):
            return task
    return -1


@jit_inline
def finish_task(schedule: TaskSchedule) -> None:
    """Count a claimed task as finished, which publishes its writes to the tasks of later phases."""
    while not _increment_if_equal(schedule.counters, FINISHED, _load_atomically(schedule.counters, FINISHED)):
        pass


def _emit_counter_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def _load_atomically(typing_context: Any, counters: Any, index: Any) -> Any:
    """Return `counters[index]` of an int64 array, by a sequentially consistent load."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_emit_counter_address(context, builder, signature, values), "seq_cst", align=8)

    return types.int64(counters, types.intp), generate_code


@intrinsic
def _increment_if_equal(typing_context: Any, counters: Any, index: Any, expected: Any) -> Any:
    """Add 1 to `counters[index]` if it equals `expected`, by compare-and-swap; return whether it did."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_counter_address(context, builder, signature, values)
        incremented = builder.add(values[2], values[2].type(1))
        return builder.extract_value(builder.cmpxchg(address, values[2], incremented, "seq_cst"), 1)

    return types.boolean(counters, types.intp, types.int64), generate_code
