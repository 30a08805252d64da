"""Checks each node before a worker starts there: its versions, its access to the run, its modules and its GPU."""

import contextlib
import importlib.metadata
import importlib.util
import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain.config.importing import custom_modules
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.job import Job
from raytrain.errors import InputError
from raytrain.launch.machine import cuda_problem
from raytrain.launch.on_ray.timeouts import RAY_CALLS
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.user_code.importer import importable
from raytrain.version import __version__


@dataclass(frozen=True)
class Bundle:
    """One worker's resources, which a placement group holds on a node."""

    node_id: str
    group: PlacementGroup
    index: int


class NodeChecks:
    """Runs `check_node` once on each node, as a Ray task inside a bundle that the driver holds there."""

    def __init__(self, job: Job, gpus: float, trusted: set[str]) -> None:
        self._job = job.to_bytes()
        self._gpus = gpus
        self._passed = set(trusted)
        self._running: dict[str, Any] = {}

    def have_passed(self, bundles: list[Bundle]) -> bool:
        return all(bundle.node_id in self._passed for bundle in bundles)

    @RAY_CALLS.with_timeout
    def poll(self, bundles: list[Bundle], retry_storage: bool) -> dict[str, str]:
        """Starts the checks that the bundles' nodes still need, and returns the finished ones' problems, by node."""
        for bundle in bundles:
            if bundle.node_id not in self._passed and bundle.node_id not in self._running:
                strategy = PlacementGroupSchedulingStrategy(bundle.group, bundle.index)
                task: Any = ray.remote(max_calls=1, max_retries=0)(check_node)
                task = task.options(num_cpus=0, num_gpus=self._gpus, scheduling_strategy=strategy)
                self._running[bundle.node_id] = task.remote(self._job, versions(), self._gpus > 0, retry_storage)
        problems = {}
        for node_id, result in list(self._running.items()):
            if not ray.wait([result], timeout=0)[0]:
                continue
            del self._running[node_id]
            try:
                problem = ray.get(result)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                last_line = str(error).strip().rpartition("\n")[2]
                problem = f"cannot run raytrain: {last_line}. Install the driver's packages on every node."
            except ray.exceptions.RayError:
                continue  # The node, or the bundle on it, has gone.
            if problem:
                problems[node_id] = problem
            else:
                self._passed.add(node_id)
        return problems


def versions() -> dict[str, str]:
    """Returns the versions that all nodes must share. Ray already compares its own and Python's."""
    # A driver without GPUs may have another build of the same torch.
    return {"raytrain": __version__, "torch": importlib.metadata.version("torch").partition("+")[0]}


def check_node(job_bytes: bytes, expected: dict[str, str], needs_gpu: bool, retry_storage: bool) -> str | None:
    """Returns this node's problem, worded to follow its name. It imports torch only to look at a GPU."""
    for name, version in versions().items():
        if version != expected[name]:
            return f"has {name} {version}, and the driver has {expected[name]}. Install one version on every node."
    job = Job.model_validate_json(job_bytes)
    config = Config.model_validate(job.config)
    with RETRY_POLICY.retrying_for(config.cluster.outage_seconds if retry_storage else 0):
        try:
            if problem := _check_run_folder(job) or _check_data(job) or _check_modules(job, config):
                return problem
        except InputError as error:
            return f"has no access. {error}"
    if needs_gpu and (problem := cuda_problem()):
        return f"offers a GPU that {problem}"
    return None


def _check_run_folder(job: Job) -> str | None:
    run = RunFolder(Location(job.run))
    if (record := run.record()) is None or record.id != job.run_id:
        if run.location.is_local:
            return f"does not see the driver's {job.run}. Put run.dir on S3, or on a disk that every node mounts."
        return f"does not find this run in {job.run}. Give every node the driver's AWS_ENDPOINT_URL."
    probe = run.location / "attempts" / f".check-{uuid.uuid4().hex}"
    probe.write(b"check\n")
    probe.remove()
    return None


def _check_data(job: Job) -> str | None:
    if (dataset := Dataset.find(Location(job.data.location))) is None:
        return f"does not see the data in {job.data.location}. Put data.dir on S3, or on a disk that every node mounts."
    _ = dataset.schema  # It is read from the store on first use.
    for name in (*job.sources[:1], *job.sources[-1:]):
        if (shard := Location.of(name if "://" in name else os.path.join(job.folder, name))).info() is None:
            return f"does not see {shard}. Put the data on S3, or on a disk that every node mounts."
    return None


def _check_modules(job: Job, config: Config) -> str | None:
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
    with importable(job.code, job.search_path):
        for module in custom_modules(config):
            if importlib.util.find_spec(module) is None:
                return f"has no module {module}. Install it there, or put it beside the config, from where it is sent."
    return None
