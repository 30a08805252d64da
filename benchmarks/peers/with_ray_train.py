"""The plain script inside Ray Train, on a local instance without the dashboard."""

import os
import tempfile

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from with_torchrun import train
from workloads import job_of_command

job = job_of_command()
paths = [os.path.dirname(__file__)]
if os.environ.get("PYTHONPATH"):
    paths.append(os.environ["PYTHONPATH"])
os.environ.update(PYTHONPATH=os.pathsep.join(paths), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    ray.init("local", num_cpus=job["workers"], include_dashboard=False, log_to_driver=False, _temp_dir=folder)
    TorchTrainer(
        train,
        train_loop_config=job,
        scaling_config=ScalingConfig(num_workers=job["workers"]),
        run_config=RunConfig(storage_path=folder),
    ).fit()
    ray.shutdown()
