"""The parallel map that `prepare` is handed: Ray tasks, on the nodes that see the files."""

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
from raytrain.launch.on_ray.answers import ANSWERS
from raytrain.launch.on_ray.connection import cluster_address, connection
from raytrain.launch.on_ray.log import RayLog
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY

_PROBE_SECONDS = 60


@contextlib.contextmanager
def parallel_map(config: Config, note: Callable[[str], None], places: list[Location]) -> Iterator[Map]:
    data = config.data
    # The library of subword tokenizers has threads for all of one machine's cores.
    is_threaded = isinstance(data, TokenSettings) and data.tokenizer not in ("word", "char", "byte")
    wanted = data.workers or (
        1 if config.cluster.launcher != "ray" or (is_threaded and not cluster_address()) else None
    )
    if wanted == 1 or (not wanted and not cluster_address() and cores() == 1):
        yield map
        return
    with RayLog().capturing(), connection() as link:
        note(link.activity)
        if link.private:
            link.private.start_for_tasks(wanted or cores())
        link.connect()
        nodes = _nodes_that_see([place.url for place in places])
        if not (cpus := int(sum(nodes.values()))):
            note("No node with free CPUs sees the files and data.dir, so this process prepares them alone.")
            yield map
            return
        note(f"Preparing with {wanted or cpus} tasks at once, on {len(nodes)} node{'s' * (len(nodes) > 1)}.")
        yield functools.partial(_ray_map, set(nodes), wanted or 2 * cpus, config.cluster.outage_seconds)


def _nodes_that_see(urls: list[str]) -> dict[str, float]:
    """With their CPUs."""
    import ray

    free = ANSWERS.awaited(ray._private.state.available_resources_per_node)()
    nodes = {
        node["NodeID"]: node["Resources"]["CPU"]
        for node in ANSWERS.awaited(ray.nodes)()
        if node["Alive"] and free.get(node["NodeID"], {}).get("CPU", 0) >= 1
    }
    expected, probe = _sizes(urls), ray.remote(num_cpus=0)(_sizes)
    probes = {probe.options(label_selector={"ray.io/node-id": node}).remote(urls): node for node in nodes}
    seeing = {}
    for answer in ray.wait(list(probes), num_returns=len(probes), timeout=_PROBE_SECONDS)[0] if probes else ():
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(answer) == expected:
                seeing[probes[answer]] = nodes[probes[answer]]
    return seeing


def _sizes(urls: list[str]) -> list[int | None]:
    return [(Location(url).info() or {}).get("size") for url in urls if not url.startswith("builtin:")]


def _ray_map(
    nodes: set[str], at_once: int, patience: float, function: Callable[[Any], Any], parts: Iterable[Any]
) -> Iterator[Any]:
    """In order, and never far ahead. Ray runs a task again if its worker or node dies."""
    import ray

    from raytrain.launch.on_ray.nodes import live_nodes

    task = ray.remote(num_cpus=1, label_selector={"ray.io/node-id": f"in({','.join(sorted(nodes))})"})(_run)
    submitted = (task.remote(function, part, patience) for part in parts)
    under_way = deque(itertools.islice(submitted, at_once))
    try:
        while under_way:
            while not ray.wait([under_way[0]], timeout=10)[0]:
                if not nodes & live_nodes():
                    raise TrainingError("The nodes that were preparing the data have gone. The same command continues.")
            result = ray.get(under_way.popleft())
            under_way.extend(itertools.islice(submitted, 1))
            yield result
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RaytrainError | OSError) else error from None
    except ray.exceptions.RayError as error:
        reason = str(error).strip().partition("\n")[0]
        raise TrainingError(f"Ray failed while preparing the data: {reason} The same command continues.") from None
    finally:
        for pending in under_way:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.cancel(pending)


def _run(function: Callable[[Any], Any], part: Any, patience: float) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The task has one CPU.
    with RETRY_POLICY.lasting(patience):
        return function(part)
