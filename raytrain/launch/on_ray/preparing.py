"""Prepares data in parallel, with Ray tasks on the nodes that see the files."""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from raytrain.config.data import TokenSettings
from raytrain.config.settings import Config
from raytrain.data.prepared.staging import Map
from raytrain.errors import RaytrainError, TrainingError
from raytrain.launch.machine import cores
from raytrain.launch.on_ray.connection import Connection, cluster_address, quietly
from raytrain.launch.on_ray.internals import available_resources_per_node
from raytrain.launch.on_ray.nodes import live_nodes
from raytrain.launch.on_ray.timeouts import RAY_CALLS
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.tracking.formatting import counted

_PROBE_SECONDS = 60


@contextlib.contextmanager
def parallel_map(config: Config, note: Callable[[str], None], locations: list[Location]) -> Iterator[Map]:
    """Yields a `map` over Ray tasks on the nodes that see `locations`, or the built-in one where that is no slower."""
    if _is_serial(config):
        yield map
        return
    tasks = config.data.workers
    with quietly(), contextlib.ExitStack() as cleanup:
        connection = Connection(cleanup)
        note(connection.activity)
        if connection.private:
            connection.private.start_for_tasks(tasks or cores())
        connection.connect()
        nodes = _nodes_that_see([location.url for location in locations])
        if not (cpus := int(sum(nodes.values()))):
            note("No node with free CPUs sees the files and data.dir, so this process prepares them alone.")
            yield map
            return
        note(f"Preparing with {tasks or cpus} tasks at once, on {counted(len(nodes), 'node')}.")
        yield functools.partial(_ray_map, set(nodes), tasks or 2 * cpus, config.cluster.outage_seconds)


def _is_serial(config: Config) -> bool:
    data = config.data
    if data.workers:
        return data.workers == 1
    if config.cluster.launcher != "ray":
        return True
    # The library of subword tokenizers has threads for all of one machine's cores.
    is_threaded = isinstance(data, TokenSettings) and data.tokenizer not in ("word", "char", "byte")
    return not cluster_address() and (is_threaded or cores() == 1)


def _nodes_that_see(urls: list[str]) -> dict[str, float]:
    """Returns the CPUs of each node that has one free, and that finds the files with the sizes that they have here."""
    import ray

    free = RAY_CALLS.with_timeout(available_resources_per_node)()
    cpus = {
        node_id: node["Resources"]["CPU"]
        for node_id, node in live_nodes().items()
        if free.get(node_id, {}).get("CPU", 0) >= 1
    }
    expected = _sizes(urls)
    if not cpus:
        return {}
    task = ray.remote(num_cpus=0)(_sizes)
    probes = {task.options(label_selector={"ray.io/node-id": node_id}).remote(urls): node_id for node_id in cpus}
    finished, _ = ray.wait(list(probes), num_returns=len(probes), timeout=_PROBE_SECONDS)
    seeing = {}
    for probe in finished:
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(probe) == expected:
                seeing[probes[probe]] = cpus[probes[probe]]
    return seeing


def _sizes(urls: list[str]) -> list[int | None]:
    return [(Location(url).info() or {}).get("size") for url in urls if not url.startswith("builtin:")]


def _ray_map(
    nodes: set[str], at_once: int, outage_seconds: float, function: Callable[[Any], Any], parts: Iterable[Any]
) -> Iterator[Any]:
    """Yields the results in order, with `at_once` tasks in flight. Ray runs a task again if its worker or node dies."""
    import ray

    task = ray.remote(num_cpus=1, label_selector={"ray.io/node-id": f"in({','.join(sorted(nodes))})"})(_run)
    submitted = (task.remote(function, part, outage_seconds) for part in parts)
    in_flight = deque(itertools.islice(submitted, at_once))
    try:
        while in_flight:
            while not ray.wait([in_flight[0]], timeout=10)[0]:
                if nodes.isdisjoint(live_nodes()):
                    raise TrainingError("The nodes that were preparing the data have gone. The same command continues.")
            result = ray.get(in_flight.popleft())
            in_flight.extend(itertools.islice(submitted, 1))
            yield result
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RaytrainError | OSError):
            raise error.cause from None
        raise error from None
    except ray.exceptions.RayError as error:
        reason = str(error).strip().partition("\n")[0]
        raise TrainingError(f"Ray failed while preparing the data: {reason} The same command continues.") from None
    finally:
        for pending in in_flight:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.cancel(pending)


def _run(function: Callable[[Any], Any], part: Any, outage_seconds: float) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The task has one CPU.
    with RETRY_POLICY.retrying_for(outage_seconds):
        return function(part)
