"""The interface to Dask: creating and running tasks, and keeping shards and models on their workers.

With no `Client`, the same tasks run on Dask's local scheduler.
"""

import asyncio
import logging
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import dask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from distributed import Client, LocalCluster, Scheduler, SchedulerPlugin, Security, default_client, stealing
from distributed.active_memory_manager import ReduceReplicas, SuggestionGenerator
from distributed.comm import connect

import nearkin
from nearkin._errors import NearkinError

# The key prefixes of the tasks that create a shard, and of those that read one.
SHARD_TASK_PREFIX = "nearkin-shard"
SHARD_READ_TASK_PREFIX = "nearkin-visit"
BROADCAST_TASK_PREFIX = "nearkin-model"
FAN_IN = 16  # the maximum number of inputs to one task of a tree reduction

Tag = TypeVar("Tag")


class ShardAffinityPlugin(SchedulerPlugin):
    """A scheduler plugin that runs each task that reads a shard on the shard's worker.

    By default, Dask would copy the shard to any idle worker, which would then store and index it again. Dask's public
    `workers=` cannot prevent that: a loosely restricted task can be stolen, and a strictly restricted one waits forever
    if its worker is lost. So this plugin modifies scheduler internals, for nearkin's own tasks only.

    `Scheduler.set_restrictions` cannot make a restriction loose or exempt a task from stealing. The `work-stealing` and
    `default-task-durations` settings are read when the scheduler starts, so a client cannot set them on a running one.
    """

    name, idempotent = "nearkin", True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        # Exempt these tasks from work stealing.
        stealing.fast_tasks.update((SHARD_TASK_PREFIX, SHARD_READ_TASK_PREFIX))

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Restrict a shard's dependent tasks to its workers, when the shard is ready or a dependent starts waiting."""
        task = self.scheduler.tasks.get(key)
        if task is None or task.prefix.name not in (SHARD_TASK_PREFIX, SHARD_READ_TASK_PREFIX):
            return
        pairs = [(task, dependent) for dependent in task.dependents] if finish == "memory" else []
        pairs += [(dependency, task) for dependency in task.dependencies] if finish == "waiting" else []
        for shard, reader in pairs:
            if shard.prefix.name == SHARD_TASK_PREFIX and shard.who_has:
                reader.worker_restrictions = {worker.address for worker in shard.who_has}
                reader.loose_restrictions = True  # Fall back to another worker if this one is lost.


class _ReduceReplicasExceptBroadcasts(ReduceReplicas):
    """Dask's default memory policy, without its suggestions to drop a replica of a broadcast value."""

    def run(self) -> SuggestionGenerator:
        for suggestion in super().run():
            if suggestion.ts.prefix.name != BROADCAST_TASK_PREFIX:
                yield suggestion


class BroadcastRetentionPlugin(SchedulerPlugin):
    """A scheduler plugin that keeps each worker's replica of a broadcast value until the value is released.

    By default, Dask's active memory manager drops a replica whenever no task that needs it is assigned to its worker.
    The worker's next such task would then fetch the model, and build its index, again.
    """

    name, idempotent = "nearkin-broadcast", True

    async def start(self, scheduler: Scheduler) -> None:
        memory_manager = scheduler.extensions["amm"]
        for policy in [policy for policy in memory_manager.policies if type(policy) is ReduceReplicas]:
            memory_manager.policies.remove(policy)
            memory_manager.add_policy(_ReduceReplicasExceptBroadcasts())


def get_default_client() -> Client | None:
    """Return Dask's current `Client`, or None if there is none."""
    try:
        return default_client()
    except ValueError:
        return None


@contextmanager
def start_local_cluster(
    worker_count: int | None = None, threads_per_worker: int | None = None, **options: Any
) -> Iterator[Client]:
    """Start a local cluster on the loopback interface, yield its client, and stop it on exit.

    It uses TLS with a temporary certificate, because any local user could otherwise submit code to it. `options` are
    passed to `LocalCluster`.
    """
    # The scheduler serves its health page even with no dashboard, and by default to the whole network.
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=threads_per_worker,
            host="127.0.0.1",
            security=True,
            dashboard_address=None,
            scheduler_kwargs=scheduler_options,
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def connect_to_cluster(address: str, timeout_seconds: float) -> Client:
    """Return a client of the scheduler at `address`, which must complete a handshake within `timeout_seconds`."""
    if address.startswith("tls://") and dask.config.get("distributed.comm.tls.ca-file") is None:
        raise NearkinError(f"{address} needs certificates. Set `distributed.comm.tls` in Dask's configuration.")

    async def check_connection() -> None:  # A `Client` hangs on a port that accepts but never responds.
        connection = connect(address, timeout_seconds, **Security().get_connection_args("client"))
        await (await asyncio.wait_for(connection, timeout_seconds)).close()

    asyncio.run(check_connection())
    return Client(address)


def prepare_cluster() -> None:
    """Check that the scheduler and all workers run this version of nearkin, and register the scheduler plugins.

    Do nothing if there is no `Client`.
    """

    def get_version() -> str | None:  # Pickled by value, so it runs even where nearkin is not installed.
        try:
            return __import__("nearkin").__version__
        except ImportError:
            return None

    if (client := get_default_client()) is None:
        return
    worker_versions = {
        f"worker {address}": installed_version
        for address, installed_version in client.run(get_version, on_error="ignore").items()
    }
    for node, installed_version in (worker_versions | {"scheduler": client.run_on_scheduler(get_version)}).items():
        if installed_version != nearkin.__version__:
            version_text = f"version {installed_version}" if installed_version else "none"
            raise NearkinError(
                f"This is nearkin {nearkin.__version__}, but the {node} has {version_text}. "
                "Install the same version on every machine of the cluster."
            )
    client.register_plugin(ShardAffinityPlugin())
    client.register_plugin(BroadcastRetentionPlugin())


def count_cluster_threads() -> int:
    """Return the total number of worker threads, or 1 with no `Client`. Each task searches on one thread."""
    client = get_default_client()
    return max(1, sum(client.nthreads().values())) if client else 1


def create_task(function: Callable[..., Any], *arguments: Any, name: str | None = None) -> Delayed:
    """Return a lazy call of `function(*arguments)`, whose key has the prefix `name` or the function's name.

    An argument that is a `Delayed`, or a list that contains one, becomes a dependency. Others are passed unchanged.
    `dask.delayed` is avoided because it traverses every tuple and dataclass, and releases persisted results that are
    inside a list.
    """
    dependencies: list[Any] = []

    def to_task_reference(value: Any) -> Any:
        if isinstance(value, Delayed):
            dependencies.append(value)
            return TaskRef(value.key)
        has_tasks = isinstance(value, list) and any(isinstance(item, Delayed) for item in value)
        return List(*map(to_task_reference, value)) if has_tasks else value

    key = f"{name or function.__name__.strip('_')}-{uuid.uuid4().hex}"
    layer: Any = {key: Task(key, function, *map(to_task_reference, arguments))}
    return Delayed(key, HighLevelGraph.from_collections(key, layer, dependencies))


def create_constant_task(value: object) -> Delayed:
    """Return a task whose result is `value`, so that several tasks can share one copy of it."""
    return create_task(_get_constant, value, name="nearkin-queries")


def _get_constant(value: object) -> object:
    return value


def create_shard_task(function: Callable[..., Any], shard: Delayed, *arguments: Any) -> Delayed:
    """Return a task for `function(shard, *arguments)`, which `ShardAffinityPlugin` runs on the shard's worker."""
    return create_task(function, shard, *arguments, name=SHARD_READ_TASK_PREFIX)


def create_tree_reduction(function: Callable[[list[Any]], Any], tasks: list[Delayed]) -> Delayed:
    """Return a task that reduces the results of `tasks` in order, by applying `function` to lists of up to FAN_IN.

    No process holds all the results at once. `function` must accept its own outputs as inputs.
    """
    while len(tasks) > FAN_IN:
        tasks = [create_task(function, tasks[start : start + FAN_IN]) for start in range(0, len(tasks), FAN_IN)]
    return create_task(function, tasks)


def compute_tasks(tasks: Sequence[Delayed]) -> list[Any]:
    """Run `tasks` without graph optimization, wait for them, and return their results in order."""
    with _suppress_large_graph_warning():
        return list(dask.compute(*tasks, optimize_graph=False))


def persist_tasks(tasks: Sequence[Delayed]) -> list[Delayed]:
    """Start `tasks`, and return handles that keep their results on the workers. Dask recomputes a lost result."""
    with _suppress_large_graph_warning():
        return list(dask.persist(*tasks, optimize_graph=False))


def broadcast_value(value: object) -> Delayed:
    """Return a persisted task for a pickled copy of `value`, which each worker fetches once.

    Unlike scattered data, it survives the loss of any worker.
    """
    return persist_tasks(
        [create_task(pickle.loads, pickle.dumps(value, pickle.HIGHEST_PROTOCOL), name=BROADCAST_TASK_PREFIX)]
    )[0]


def persist_balanced(shards: Sequence[Delayed], row_counts: Sequence[int]) -> list[Delayed]:
    """Persist `shards`, assigning each worker rows in proportion to its threads, and return them in order.

    Shards are assigned greedily, in descending order of `row_counts`, to the worker with the lowest resulting load.
    """
    client = get_default_client()
    if client is None or not (thread_counts := client.nthreads()):
        return persist_tasks(shards)
    loads = dict.fromkeys(thread_counts, 0)
    assignments: dict[str, list[int]] = {worker: [] for worker in thread_counts}
    for shard_index in sorted(range(len(shards)), key=lambda shard_index: -row_counts[shard_index]):
        worker = min(loads, key=lambda worker: (loads[worker] + row_counts[shard_index]) / thread_counts[worker])
        loads[worker] += row_counts[shard_index]
        assignments[worker].append(shard_index)
    persisted: dict[int, Delayed] = {}
    for worker, shard_indices in assignments.items():
        if shard_indices:
            with _suppress_large_graph_warning():
                tasks = [shards[shard_index] for shard_index in shard_indices]
                started = client.persist(tasks, optimize_graph=False, workers=[worker], allow_other_workers=True)
            persisted.update(zip(shard_indices, started, strict=True))
    return [persisted[shard_index] for shard_index in range(len(shards))]


def iter_prefetched_results(tasks: Iterable[tuple[Tag, Delayed]], prefetch_count: int) -> Iterator[tuple[Tag, Any]]:
    """Yield (tag, result) for each (tag, task) in order, while up to `prefetch_count` later tasks run."""
    started: deque[tuple[Tag, Delayed]] = deque()
    for tag, task in tasks:
        started.append((tag, persist_tasks([task])[0]))
        if len(started) > prefetch_count:
            yield started[0][0], compute_tasks([started.popleft()[1]])[0]
    while started:
        yield started[0][0], compute_tasks([started.popleft()[1]])[0]


def _suppress_large_graph_warning() -> AbstractContextManager[Any]:
    """Return a context manager that disables Dask's large graph warning.

    Models and queries are deliberately sent through the scheduler, so that it can resend them when a worker is lost.
    """
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
