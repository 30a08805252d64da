"""How this process computes: its device, threads, precision and determinism."""

import contextlib
import platform
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.utils.deterministic

from raytrain.config.settings import Config
from raytrain.data.batches.shuffle import ORDER_VERSION
from raytrain.errors import InputError
from raytrain.rng import generators_restored

SUM_ORDER = "the order of the gradients' sum"

_NO_DETERMINISTIC_KERNEL = " does not have a deterministic implementation"  # torch gives this error no type.
_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CUDA_ERROR_MEMORY_ALLOCATION = 2
# On the host, torch raises a plain RuntimeError, whose text begins in one of these ways.
_HOST_ERROR_PREFIXES = ("[enforce fail at alloc_cpu.cpp", "Storage size calculation overflowed")


@dataclass(frozen=True)
class Runtime:
    """Holds the settings of the computation, with `auto` resolved for one device, and applies them to torch."""

    device: torch.device
    threads: int
    exact: bool
    strict: bool
    """Whether an operation without a deterministic kernel is an error, as it is if `train.exact` is set to true."""
    precision: str
    gpu_memory_fraction: float | None
    training: bool
    base_dtype: torch.dtype | None = None
    """What a LoRA base in half precision computes in. `auto` keeps bf16 wherever that is fast, on a CPU too."""
    nondeterministic: set[str] = field(default_factory=set, compare=False)
    """The first operation without a deterministic kernel that this process has trained with, if there is one."""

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
        exact = config.train.exact is not False
        strict = training and config.train.exact is True
        cluster = config.cluster
        base_dtype = _HALF_TYPES.get(precision, torch.float32) if config.model.lora else None
        if base_dtype and config.train.precision == "auto" and not on_gpu and _cpu_has_bf16():
            base_dtype = torch.bfloat16
        return cls(device, cluster.threads, exact, strict, precision, cluster.gpu_memory_fraction, training, base_dtype)

    def as_configured(self, config: Config) -> "Runtime":
        """Returns that of a current GPU, if the config asks for one and this is a CPU's. It is only for estimates."""
        if self.device.type == "cuda" or not config.cluster.gpus_per_worker:
            return self
        precision = "bf16" if config.train.precision == "auto" else self.precision
        base_dtype = _HALF_TYPES.get(precision, torch.float32) if config.model.lora else None
        return replace(self, device=torch.device("cuda"), precision=precision, base_dtype=base_dtype)

    def autocast(self, device: torch.device | None = None) -> contextlib.AbstractContextManager[Any]:
        if self.precision not in _HALF_TYPES:
            return contextlib.nullcontext()
        # A weight that was cached by a pass without gradients would get none from a later pass.
        return torch.autocast((device or self.device).type, _HALF_TYPES[self.precision], cache_enabled=False)

    def relaxes_for(self, error: RuntimeError) -> bool:
        """Allows operations without a deterministic kernel from now on, if one has raised this error.

        They are not allowed from the start, since torch would then give fused attention a nondeterministic kernel too.
        """
        operation, is_refusal, _ = str(error).partition(_NO_DETERMINISTIC_KERNEL)
        if self.strict or not is_refusal or torch.is_deterministic_algorithms_warn_only_enabled():
            return False
        _allow_nondeterministic_kernels()
        self.nondeterministic.add(operation.rpartition("\n")[2])
        return True

    @contextlib.contextmanager
    def kernels_required(self) -> Iterator[None]:
        """Refuses an operation without a deterministic kernel, in a sharded pass, which cannot be begun again."""
        try:
            yield
        except RuntimeError as error:
            operation, is_refusal, _ = str(error).partition(_NO_DETERMINISTIC_KERNEL)
            if not is_refusal:
                raise
            name = operation.rpartition("\n")[2]
            raise InputError(
                f"train.shard_model cannot take {name}, for which torch has no deterministic kernel. Replace that "
                "operation, or set train.exact=false, and give up equal weights after a restart."
            ) from None

    @contextlib.contextmanager
    def relaxed(self) -> Iterator[None]:
        """Allows operations without a deterministic kernel in a block that changes no weight."""
        was_relaxed = torch.is_deterministic_algorithms_warn_only_enabled()
        if self.strict or was_relaxed or not torch.are_deterministic_algorithms_enabled():
            yield
            return
        _allow_nondeterministic_kernels()
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(True)

    def conditions(self) -> dict[str, Any]:
        """Lists what the bits of a result depend on, under the names that an attempt stores and a warning uses."""
        return {
            "train.exact": self.exact,
            "train.precision": self.precision,
            "the thread count (cluster.cpus_per_worker)": self.threads,
            "the processor": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else _cpu_name(),
            "the torch version": str(torch.__version__),
            "the version of the data order": ORDER_VERSION,
            SUM_ORDER: "a binary tree",
            **({"the type of a half-precision base": str(self.base_dtype)} if self.base_dtype else {}),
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
                torch.use_deterministic_algorithms(True)
                override(torch.utils.deterministic, "fill_uninitialized_memory", False)
                if not self.training:
                    _allow_nondeterministic_kernels()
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


def _allow_nondeterministic_kernels() -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    warnings.filterwarnings("ignore", f".*{_NO_DETERMINISTIC_KERNEL}")


def _cpu_has_bf16() -> bool:
    """Whether it has instructions for bf16 products. Without them those are many times as slow as in fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def host_memory() -> int:
    """Returns the bytes of memory that this machine has, or its container's limit."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
