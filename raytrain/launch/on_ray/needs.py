"""What each worker needs of a node, how many are wanted, and how to say so."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from raytrain.config.cluster import ClusterSettings, sharers
from raytrain.errors import TrainingError
from raytrain.launch.on_ray.answers import ANSWERS
from raytrain.tracking.formatting import counted

Resources = Mapping[str, float]
TYPE_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class Needs:
    """The resources of one worker, and the range of workers to ask Ray for."""

    cluster: ClusterSettings
    cpus: float
    gpus: float
    fewest: int
    most: int

    @classmethod
    def of(cls, cluster: ClusterSettings, has_gpus: bool) -> "Needs":
        gpus = cluster.gpus_per_worker
        if gpus is None:
            gpus = float(has_gpus or cluster.accelerator_type is not None)
        return cls(cluster, cluster.cpus_per_worker, gpus, cluster.min_workers, cluster.max_workers)

    def at_most(self, workers: int) -> "Needs":
        """No GPU is held for nothing. CPU workers that were asked for by number all start."""
        fewest = min(self.fewest, workers) if self.gpus else self.fewest
        return replace(self, fewest=fewest, most=max(fewest, min(self.most, workers)))

    @property
    def bundle(self) -> dict[str, float]:
        """An accelerator type is a resource of which Ray Train, too, asks for a trace."""
        bundle = self.bundle_of_any_type
        if self.cluster.accelerator_type:
            bundle[TYPE_PREFIX + self.cluster.accelerator_type] = 0.001
        return bundle

    @property
    def bundle_of_any_type(self) -> dict[str, float]:
        return {"CPU": self.cpus, **self._scarce}

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.gpus == 1 else "gloo"

    @property
    def _scarce(self) -> dict[str, float]:
        return {**({"GPU": self.gpus} if self.gpus else {}), **self.cluster.resources}

    def fit_on(self, nodes: Iterable[Resources], ignoring: str | None = None) -> int:
        """How many workers those nodes can take."""
        wanted = {name: amount for name, amount in self.bundle.items() if name != ignoring}
        return sum(min(_fit(name, amount, node) for name, amount in wanted.items()) for node in nodes)

    def workers(self, count: int) -> str:
        shown = self._scarce if self.gpus else {"CPU": self.cluster.cpus_per_worker, **self._scarce}
        each = " and ".join(f"{amount:g} {name}" for name, amount in shown.items())
        kind = f" ({self.cluster.accelerator_type})" if self.cluster.accelerator_type else ""
        return f"{counted(count, 'worker')} with {each}{kind}{' each' if count > 1 else ''}"

    def waiting(self) -> str:
        return f"Waiting for room for {self.workers(self.fewest)}; the cluster has {self.supply()}..."

    def not_met(self) -> TrainingError:
        less = "Lower cluster.workers" if self.fewest > 1 else "Ask for less under cluster"
        return TrainingError(
            f"Waited {self.cluster.wait_seconds:g} s for {self.workers(self.fewest)}; the cluster has "
            f"{self.supply()}. {less}, or raise cluster.wait_seconds."
        )

    @ANSWERS.awaited
    def supply(self, with_cpus: bool = True) -> str:
        """What the cluster has of each thing that is needed."""
        import ray

        total, free = ray.cluster_resources(), ray.available_resources()
        parts = [
            f"{total.get(name, 0):g} {name}{'s' * (name in ('CPU', 'GPU') and total.get(name) != 1)}"
            + (f" ({free.get(name, 0):g} free)" if free.get(name, 0) < total.get(name, 0) else "")
            for name in (*self._scarce, "CPU")
            if with_cpus or name != "CPU"
        ]
        if self.cluster.accelerator_type:
            parts.append(_types(total))
        return " and ".join(parts)


def _fit(name: str, amount: float, node: Resources) -> int:
    if name == "GPU":
        return int(node.get(name, 0)) * sharers(amount)
    return int(node.get(name, 0) / amount + 1e-6)


def _types(resources: Resources) -> str:
    kinds = sorted(name.removeprefix(TYPE_PREFIX) for name in resources if name.startswith(TYPE_PREFIX))
    if not kinds:
        return "no accelerator type"
    return f"the accelerator type{'s' if len(kinds) > 1 else ''} {', '.join(kinds)}"
