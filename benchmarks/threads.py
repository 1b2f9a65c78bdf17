"""Measure how a learned fit scales with threads.

    python benchmarks/threads.py speed [NAME ...]     # the time on one thread and on all
    python benchmarks/threads.py simulate [NAME ...]  # the speed-up that the fit's tasks allow on 2 to 16 cores
    python benchmarks/threads.py gil [NAME ...]       # the share of a one-thread fit that holds the GIL; needs py-spy

`simulate` runs a fit for 16 threads on one, records each task's CPU time and dependencies, and replays them through a
greedy scheduler. It ignores the GIL, memory bandwidth and the cost of waking a thread, so it is an upper bound: a fit
that holds the GIL for a share g of its time gains at most 1 / g. protocol.py defines the tables.
"""

import argparse
import heapq
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import protocol
from timing import compute_geometric_mean, measure_best_time

from nearkin import NearkinClassifier, NearkinRegressor
from nearkin._methods.learned.metric.step import runner
from nearkin._runtime import parallel

DEFAULT_TABLES = ["credit_card", "rice_farms", "chile_vote", "nmes_visits", "serum_chains", "movies"]
CORE_COUNTS = 2, 4, 8, 16
SAMPLES_PER_SECOND = 100


def fit_model(problem, n_jobs):
    estimator = (NearkinRegressor if problem.is_regression else NearkinClassifier)(n_jobs=n_jobs)
    return estimator.fit(problem.train, problem.train_targets)


class TaskRecorder:
    """A stand-in for the thread pool, which runs everything on the calling thread and records the task graph."""

    def __init__(self):
        self.durations, self.dependencies = [], []
        self._frontier, self._start_time = [], time.thread_time()

    def add_task(self, duration, dependencies):
        self.durations.append(duration)
        self.dependencies.append(dependencies)
        return len(self.durations) - 1

    def end_serial_task(self):
        """Record the CPU time since the last task as a task that follows the frontier, and return its index."""
        now = time.thread_time()
        self._frontier, self._start_time = [self.add_task(now - self._start_time, self._frontier)], now
        return self._frontier[0]

    def run_loop(self, function, items):
        fork, last_tasks = self.end_serial_task(), []
        for item in items:
            self._frontier = [fork]
            function(item)
            last_tasks.append(self.end_serial_task())
        self._frontier = last_tasks

    def run_schedule(self, run_tasks, schedule, n_jobs):
        """Run a kernel's tasks one per call, and record each one's time less that of a call without a task."""
        self.end_serial_task()

        def measure_call(task_count):
            prefix, start = schedule._replace(phase_starts=schedule.phase_starts[:task_count]), time.thread_time()
            run_tasks(prefix)
            return time.thread_time() - start

        overhead, previous_phase = min(measure_call(0) for _ in range(3)), []
        for task, phase_start in enumerate(schedule.phase_starts):
            if task == phase_start:
                previous_phase, self._frontier = [self.add_task(0, self._frontier)], []
            self._frontier.append(self.add_task(max(0, measure_call(task + 1) - overhead), previous_phase))
        self._start_time = time.thread_time()

    def simulate_time(self, core_count):
        """Return the time that `core_count` cores need, if each idle one takes the task that has been ready longest."""
        waiting_counts, dependents = list(map(len, self.dependencies)), [[] for _ in self.durations]
        for task, dependencies in enumerate(self.dependencies):
            for dependency in dependencies:
                dependents[dependency].append(task)
        ready, running, now = deque([0]), [], 0.0
        while ready or running:
            while ready and len(running) < core_count:
                task = ready.popleft()
                heapq.heappush(running, (now + self.durations[task], task))
            now, task = heapq.heappop(running)
            for dependent in dependents[task]:
                waiting_counts[dependent] -= 1
                if not waiting_counts[dependent]:
                    ready.append(dependent)
        return now


def record_tasks(problem):
    recorder = TaskRecorder()
    with (
        patch("os.sched_getaffinity", lambda _: range(max(CORE_COUNTS)), create=True),
        patch.object(parallel, "get_current_pool", lambda: recorder),
        patch.object(parallel, "ThreadPool", nullcontext),
        patch.object(runner, "run_schedule", recorder.run_schedule),
    ):
        fit_model(problem, max(CORE_COUNTS))
    recorder.end_serial_task()
    return recorder


def simulate_cores(problem):
    recorder = record_tasks(problem)
    total_time = sum(recorder.durations)
    row = {f"{count} cores": total_time / recorder.simulate_time(count) for count in CORE_COUNTS}
    return row | {
        "unlimited": total_time / recorder.simulate_time(np.inf),
        "tasks": np.count_nonzero(recorder.durations),
    }


def measure_speed(problem):
    one, every = (measure_best_time(lambda n=n: fit_model(problem, n), repeats=3, time_budget=2) for n in (1, -1))
    return {"one thread, s": one, "all threads, s": every, "speed-up": one / every}


def measure_gil_share(problem):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stacks.txt")
        options = f"record --gil --nonblocking --format raw --rate {SAMPLES_PER_SECOND} --output".split()
        command = ["py-spy", *options, path, "--", sys.executable, __file__, "profiled", problem.name]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        stacks = [line.rpartition(" ") for line in path.read_text().splitlines()]
    seconds = float(output.partition("seconds=")[2].split()[0])
    sample_count = sum(int(count) for stack, _, count in stacks if "run_profiled_fit" in stack)
    return {"holding the GIL, %": 100 * sample_count / SAMPLES_PER_SECOND / seconds}


def run_profiled_fit(problem):
    start = time.perf_counter()
    fit_model(problem, 1)
    print(f"seconds={time.perf_counter() - start}")


def main():
    measures = {"speed": measure_speed, "simulate": simulate_cores, "gil": measure_gil_share}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=[*measures, "profiled"], metavar="{speed,simulate,gil}")
    parser.add_argument("names", nargs="*", metavar="NAME", default=DEFAULT_TABLES)
    options = parser.parse_args()
    if options.mode != "gil":
        fit_model(protocol.load_problem("carseats"), 1)  # Loads the kernels.
    if options.mode == "profiled":
        run_profiled_fit(protocol.load_problem(options.names[0]))
        return
    rows = []
    for name in options.names:
        problem = protocol.load_problem(name)
        rows.append(measures[options.mode](problem))
        if len(rows) == 1:
            print(f"| table | rows | {' | '.join(rows[0])} |\n|" + " --- |" * (2 + len(rows[0])))
        cells = " | ".join(f"{value:,.{2 if value < 1000 else 0}f}" for value in rows[-1].values())
        print(f"| {name} | {len(problem.train):,} | {cells} |", flush=True)
    means = " | ".join(f"{compute_geometric_mean(row[key] for row in rows):,.2f}" for key in rows[0])
    print(f"| geometric mean | | {means} |")


if __name__ == "__main__":
    main()
