"""The `cluster` section."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from raytrain.config.fields import NonNegative, Positive, Text, Whole
from raytrain.config.section import Section

MAX_WORKERS = 4096
_MIN_COLLECTIVE_SECONDS = 1800  # Rank 0 may take long over a large checkpoint.
_MAX_COLLECTIVE_SECONDS = 20 * 86_400  # torch keeps some timeouts as 32-bit milliseconds.
_RESOURCE_NAME = re.compile(r"[A-Za-z0-9][\w./:-]*", re.ASCII)


def _number_or_range(value: Any) -> Any:
    if value == "auto":
        return value
    counts = value if isinstance(value, list | tuple) else [value, value]
    if len(counts) != 2 or not all(type(count) is int and 1 <= count <= MAX_WORKERS for count in counts):
        raise ValueError(
            f"should be auto, a whole number from 1 to {MAX_WORKERS}, or a range such as [2,8], not {value!r}."
        )
    if counts[0] > counts[1]:
        raise ValueError(f"has the larger number first. Write [{counts[1]},{counts[0]}].")
    return value


def workers_per_gpu(share: float) -> int:
    """Counts the workers that fit on one GPU if each takes this share. Ray never splits a share over two GPUs."""
    return int(1 / share + 1e-9)


class ClusterSettings(Section):
    """How many workers train, what each of them needs, and how long the run waits when something fails."""

    launcher: Literal["ray", "local", "torchrun"] = Field(
        "ray",
        description="What starts the workers. `local` trains in the command's own process, without Ray. A command "
        "that runs under `torchrun` detects that by itself.",
    )
    workers: Annotated[int | tuple[int, int] | Literal["auto"], BeforeValidator(_number_or_range)] = Field(
        1,
        description="The number of Ray workers. Give a number, or `[min, max]` to shrink and grow with the cluster. "
        "`auto` is one for each GPU, or for each core where there are no GPUs, up to the number of slices in a "
        "batch.",
    )
    gpus_per_worker: NonNegative | None = Field(
        None,
        le=1,
        description="The GPUs for each worker: 0, 1, or a fraction to share one. Unset: 1 if the cluster has GPUs.",
    )
    gpu_memory_fraction: Positive | None = Field(
        None, le=1, description="The largest share of its GPU's memory that a worker may take. Unset: all of it."
    )
    cpus_per_worker: Positive = Field(
        1,
        description="The CPU cores for each worker, which may be a fraction below 1. Rounded down, to 1 at least, it "
        "is also torch's thread count.",
    )
    accelerator_type: Text | None = Field(None, description="Use only this kind of GPU, as Ray names it: `A100`, `L4`.")
    resources: dict[str, Positive] = Field(
        {}, description="Other Ray resources that each worker needs, as in `{spot: 1}`."
    )
    max_restarts: Whole = Field(
        10,
        description="How many times one command replaces lost or hung workers. Restarts in order to grow, or after a "
        "node's drain notice, do not count.",
    )
    wait_seconds: Positive = Field(
        300, description="How many seconds to wait for the cluster to have the resources for the workers."
    )
    hang_seconds: Positive = Field(
        300, description="Workers that do nothing for this many seconds count as hung, and are replaced."
    )
    outage_seconds: NonNegative = Field(
        600, description="How many seconds a run waits for remote storage that is down."
    )

    @property
    def min_workers(self) -> int:
        if self.workers == "auto":
            return 1
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def max_workers(self) -> int:
        if self.workers == "auto":
            return MAX_WORKERS
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus_per_worker))

    @property
    def collective_timeout(self) -> timedelta:
        """How long a rank waits for the others. It outlasts a hang and an outage, which are handled elsewhere."""
        seconds = max(_MIN_COLLECTIVE_SECONDS, 2 * (self.hang_seconds + self.outage_seconds))
        return timedelta(seconds=min(seconds, _MAX_COLLECTIVE_SECONDS))

    @field_validator("cpus_per_worker")
    @classmethod
    def _whole_above_one(cls, amount: float) -> float:
        if amount > 1 and amount % 1:
            raise ValueError(f"cannot be {amount}: Ray takes fractions only below 1. Use a whole number.")
        return amount

    @field_validator("accelerator_type")
    @classmethod
    def _plain_name(cls, name: str | None) -> str | None:
        if name is not None and not _RESOURCE_NAME.fullmatch(name):
            raise ValueError(f"cannot name {name!r}. Use letters, digits and . / : _ - only.")
        return name

    @field_validator("resources")
    @classmethod
    def _custom_resources(cls, resources: dict[str, float]) -> dict[str, float]:
        for name, amount in resources.items():
            if name.upper() in ("CPU", "GPU"):
                raise ValueError(f"cannot hold {name}. Set cluster.{name.lower()}s_per_worker instead.")
            cls._plain_name(name)
            cls._whole_above_one(amount)
        return resources
