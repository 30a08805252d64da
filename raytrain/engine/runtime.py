"""How this process computes: its device, threads, precision and determinism."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.deterministic

from raytrain.config.settings import Config
from raytrain.data.batches.shuffle import ORDER_VERSION
from raytrain.rng import generators_restored

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CUDA_ERROR_MEMORY_ALLOCATION = 2
# On the host, torch raises a plain RuntimeError, whose text begins in one of these ways.
_HOST_ERROR_PREFIXES = ("[enforce fail at alloc_cpu.cpp", "Storage size calculation overflowed")
# glibc's numbers for the options of mallopt.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Runtime:
    """Holds the settings of the computation, with `auto` resolved for one device, and applies them to torch."""

    device: torch.device
    threads: int
    exact: bool
    precision: str
    gpu_memory_fraction: float | None

    @classmethod
    def of(cls, config: Config, device: torch.device, training: bool = True) -> "Runtime":
        """Resolves the settings. On a GPU that lacks bf16, training in it is refused, and inference uses fp32."""
        on_gpu = device.type == "cuda"
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = config.train.precision
        if precision == "auto":
            precision = "bf16" if has_bf16 else "fp32"
        if on_gpu and precision == "bf16" and not has_bf16:
            if training:
                raise config.mistake("train.precision", "is bf16, which this GPU lacks. Use fp16 or auto.")
            precision = "fp32"
        exact = not on_gpu if config.train.exact is None else config.train.exact
        return cls(device, config.cluster.threads, exact, precision, config.cluster.gpu_memory_fraction)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision not in _HALF_TYPES:
            return contextlib.nullcontext()
        # A weight that was cached by a pass without gradients would get none from a later pass.
        return torch.autocast(self.device.type, _HALF_TYPES[self.precision], cache_enabled=False)

    def conditions(self) -> dict[str, Any]:
        """Lists what the bits of a result depend on, under the names that an attempt stores and a warning uses."""
        return {
            "train.exact": self.exact,
            "train.precision": self.precision,
            "the thread count (cluster.cpus_per_worker)": self.threads,
            "the processor": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else _cpu_name(),
            "the torch version": str(torch.__version__),
            "the version of the data order": ORDER_VERSION,
        }

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets torch's global switches for the block. They and the generators are put back: this may be a notebook."""
        with contextlib.ExitStack() as undo:

            def override(owner: Any, name: str, value: bool) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            mode = torch.get_deterministic_debug_mode()
            undo.callback(torch.use_deterministic_algorithms, mode > 0, warn_only=mode == 1)
            override(torch.backends.cudnn, "benchmark", not self.exact)
            if self.exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
                override(torch.utils.deterministic, "fill_uninitialized_memory", False)
            undo.enter_context(generators_restored(self.device))
            if self.device.type == "cuda":
                for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
                    override(backend, "allow_tf32", self.precision != "fp32")
                if self.gpu_memory_fraction:
                    set_fraction = torch.cuda.set_per_process_memory_fraction
                    undo.callback(set_fraction, torch.cuda.get_per_process_memory_fraction(self.device), self.device)
                    set_fraction(self.gpu_memory_fraction, self.device)
            yield


def local_device(config: Config, index: int = 0) -> torch.device:
    """Chooses the device for a process that no cluster has placed, and makes it the current one."""
    wanted = config.cluster.gpus_per_worker
    if wanted and not torch.cuda.is_available():
        raise config.mistake("cluster.gpus_per_worker", "asks for a GPU, and this machine has none. Set it to 0.")
    if wanted == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """Tells a failed allocation from other errors, whatever a user's own error may say."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, RuntimeError) and str(error).startswith(_HOST_ERROR_PREFIXES)


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the system, only to fault every page in again at the next step.

    It lasts as long as the process. A user's own settings for malloc are left alone.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        option = ctypes.CDLL(None).mallopt
        option(_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        option(_TRIM_THRESHOLD, 1 << 30)
        option(_TOP_PAD, 64 << 20)  # A thread's heaps have this size, and an empty one is kept only with such a pad.
