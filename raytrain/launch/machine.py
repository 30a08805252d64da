"""What this machine can train on. Ray's own count takes in GPUs that are not CUDA's, such as Apple's."""

import os

import psutil

from raytrain.collector import collector_paused
from raytrain.tracking.formatting import counted


def usable_gpus() -> int:
    with collector_paused():
        import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def cores() -> int:
    """Those that this process may run on, within its container's quota."""
    with collector_paused():
        from ray._private.utils import get_num_cpus

    allowed = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count()
    return max(1, min(allowed or 1, int(get_num_cpus(override_docker_cpu_warning=True))))


def cuda_problem() -> str | None:
    """Why torch can use no GPU here, and the way out."""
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
    """Says so if this machine has NVIDIA GPUs, not hidden on purpose, and torch can use none."""
    if usable_gpus() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        present = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return None
    return f"This machine has {counted(present, 'GPU')} that {cuda_problem()}" if present else None
