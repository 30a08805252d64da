"""What must hold on a node before a worker starts there. It imports torch only to look at a GPU."""

import contextlib
import importlib.metadata
import importlib.util
import os
import uuid

from raytrain.config.importing import custom_modules
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.job import Job
from raytrain.errors import InputError
from raytrain.launch.machine import cuda_problem
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.user_code.importer import importable
from raytrain.version import __version__


def versions() -> dict[str, str]:
    """Ray already compares its own and Python's. A driver without GPUs may have another build of the same torch."""
    return {"raytrain": __version__, "torch": importlib.metadata.version("torch").partition("+")[0]}


def problem_here(content: bytes, expected: dict[str, str], needs_gpu: bool, patient: bool) -> str | None:
    """It continues a sentence that starts with the node's name."""
    for name, version in versions().items():
        if version != expected[name]:
            return f"has {name} {version}, and the driver has {expected[name]}. Install one version on every node."
    job = Job.model_validate_json(content)
    config = Config.model_validate(job.config)
    with RETRY_POLICY.lasting(config.cluster.outage_seconds if patient else 0):
        try:
            return _run_folder(job) or _data(job) or _modules(job, config) or (_gpu() if needs_gpu else None)
        except InputError as error:
            return f"has no access. {error}"


def _run_folder(job: Job) -> str | None:
    run = RunFolder(Location(job.run))
    if (record := run.record()) is None or record.id != job.run_id:
        if run.location.is_local:
            return f"does not see the driver's {job.run}. Put run.dir on S3, or on a disk that every node mounts."
        return f"does not find this run in {job.run}. Give every node the driver's AWS_ENDPOINT_URL."
    probe = run.location / "attempts" / f".check-{uuid.uuid4().hex}"
    probe.write(b"check\n")
    probe.remove()
    return None


def _data(job: Job) -> str | None:
    if (dataset := Dataset.find(Location(job.data.location))) is None:
        return f"does not see the data in {job.data.location}. Put data.dir on S3, or on a disk that every node mounts."
    _ = dataset.schema
    return None


def _modules(job: Job, config: Config) -> str | None:
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
    with importable(job.code, job.search_path):
        for module in custom_modules(config):
            if importlib.util.find_spec(module) is None:
                return f"has no module {module}. Install it there, or put it beside the config, from where it is sent."
    return None


def _gpu() -> str | None:
    problem = cuda_problem()
    return problem and f"offers a GPU that {problem}"
