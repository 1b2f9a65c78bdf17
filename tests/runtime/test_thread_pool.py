"""Nested loops on a shared pool, and task schedules within a kernel."""

import os
import threading

import numpy as np
import pytest

from nearkin._runtime.jit import noalloc_kernel
from nearkin._runtime.parallel import map_in_threads, run_parallel_chunks, share_threads
from nearkin._runtime.task_schedule import TaskSchedule, claim_task, finish_task, run_schedule

THREAD_COUNT, TIMEOUT = 4, 120


@pytest.fixture(autouse=True)
def simulate_many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(THREAD_COUNT), raising=False)


def test_nested_loops_use_every_thread_of_the_pool_and_no_other():
    barrier, initial_threads = threading.Barrier(THREAD_COUNT, timeout=TIMEOUT), set(threading.enumerate())

    def run_inner_item(item):
        barrier.wait()
        return item, threading.current_thread()

    def run_outer_item(item):  # Only the first has inner items, so the other threads must help it.
        return map_in_threads(run_inner_item, range(0 if item else 3 * THREAD_COUNT), THREAD_COUNT)

    with share_threads(THREAD_COUNT), share_threads(THREAD_COUNT):
        results = map_in_threads(run_outer_item, range(3), THREAD_COUNT)
    items, threads = zip(*results[0], strict=True)
    assert items == tuple(range(3 * THREAD_COUNT))
    assert len(set(threads)) == THREAD_COUNT
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_failure_cancels_the_loops_nested_in_other_items(error_type):
    has_started = threading.Event()

    def run_item(item, _):
        if item:
            assert has_started.wait(TIMEOUT)
            raise error_type("first failure")
        has_started.set()
        while True:
            run_parallel_chunks(lambda *_: None, 2, 1, THREAD_COUNT)

    with pytest.raises(error_type, match="first failure"), share_threads(THREAD_COUNT):
        run_parallel_chunks(run_item, 2, 1, THREAD_COUNT)


def test_loop_with_one_job_stays_on_its_thread():
    threads = set()
    with share_threads(THREAD_COUNT):
        run_parallel_chunks(lambda *_: threads.add(threading.current_thread()), 100, 1, n_jobs=1)
    assert threads == {threading.current_thread()}


@noalloc_kernel
def count_finished_predecessors(schedule, run_counts, predecessor_counts):
    task = claim_task(schedule)
    while task >= 0:
        for earlier_task in range(schedule.phase_starts[task]):
            predecessor_counts[task] += run_counts[earlier_task]
        run_counts[task] += 1
        finish_task(schedule)
        task = claim_task(schedule)


@pytest.mark.parametrize("n_jobs", [1, THREAD_COUNT])
def test_each_task_runs_once_after_all_earlier_phases(n_jobs):
    phase_sizes = np.random.default_rng(0).integers(1, 20, 500)
    run_counts, predecessor_counts = np.zeros((2, phase_sizes.sum()), np.int64)
    run_schedule(
        lambda schedule: count_finished_predecessors(schedule, run_counts, predecessor_counts),
        TaskSchedule.from_phase_sizes(phase_sizes),
        n_jobs,
    )
    assert (run_counts == 1).all()
    assert predecessor_counts.tolist() == [
        phase_sizes[:phase].sum() for phase, size in enumerate(phase_sizes) for _ in range(size)
    ]


def test_error_in_one_thread_ends_the_schedule():
    def abandon_first_task(schedule):
        if not schedule.counters[0]:
            schedule.counters[0] = 1
            raise IndexError

    with pytest.raises(IndexError):
        run_schedule(abandon_first_task, TaskSchedule.from_phase_sizes([1, 1]), THREAD_COUNT)
