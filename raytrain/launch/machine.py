"""Counts the cores and GPUs that this machine can train on, and explains those that go unused."""

import os

import psutil

from raytrain.collector import collector_paused
from raytrain.launch.on_ray.internals import cpu_quota
from raytrain.tracking.formatting import counted


def usable_gpus() -> int:
    """Returns torch's count. Ray's takes in GPUs that are not CUDA's, such as Apple's."""
    with collector_paused():
        import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def cores() -> int:
    """Returns how many cores this process may run on, within its container's quota."""
    with collector_paused():
        quota = cpu_quota()
    allowed = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count()
    return max(1, min(allowed or 1, quota))


def cuda_problem() -> str | None:
    """Says why torch can use no GPU here and what to do about it, or returns None if it can."""
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return (
            f"torch {torch.__version__} cannot use: {str(error).strip().rstrip('.')}. Install a build of torch whose "
            "CUDA the GPU's driver supports, or set cluster.gpus_per_worker=0 to train on CPUs."
        )
    return None


def unusable_gpus() -> str | None:
    """Returns a warning if this machine has NVIDIA GPUs, not hidden on purpose, and torch can use none."""
    if usable_gpus() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        present = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return None
    return f"This machine has {counted(present, 'GPU')} that {cuda_problem()}" if present else None


def idle_devices(idle: int, total: int, device: str) -> str:
    return f"{idle} of {counted(total, device)} {'stays' if idle == 1 else 'stay'} idle."


def gpus_turned_off(gpus: int) -> str:
    return f"{idle_devices(gpus, gpus, 'GPU')} cluster.gpus_per_worker=1 would train there."
