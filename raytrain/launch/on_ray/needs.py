"""What each worker needs of a node, and how to say so."""

from dataclasses import dataclass

import ray

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import TrainingError


@dataclass(frozen=True)
class Needs:
    cluster: ClusterSettings
    gpus: float

    @classmethod
    def of(cls, cluster: ClusterSettings) -> "Needs":
        if cluster.gpus_per_worker is not None:
            return cls(cluster, cluster.gpus_per_worker)
        return cls(cluster, float(bool(cluster.accelerator_type or ray.cluster_resources().get("GPU"))))

    @property
    def bundle(self) -> dict[str, float]:
        """An accelerator type is a resource of which Ray Train, too, asks for a trace."""
        kind = self.cluster.accelerator_type
        typed = {f"accelerator_type:{kind}": 0.001} if kind else {}
        return {"CPU": self.cluster.cpus_per_worker, **self._scarce, **typed}

    @property
    def _scarce(self) -> dict[str, float]:
        return {**({"GPU": self.gpus} if self.gpus else {}), **self.cluster.resources}

    def fit_in(self, resources: dict[str, float]) -> int:
        return int(min(resources.get(name, 0) / amount + 1e-6 for name, amount in self.bundle.items()))

    def workers(self, count: int) -> str:
        shown = self._scarce if self.gpus else {"CPU": self.cluster.cpus_per_worker, **self._scarce}
        each = " and ".join(f"{amount:g} {name}" for name, amount in shown.items())
        kind = f" ({self.cluster.accelerator_type})" if self.cluster.accelerator_type else ""
        return f"{count} worker{'s' * (count > 1)} with {each}{kind}{' each' * (count > 1)}"

    def waiting(self) -> str:
        return f"Waiting for room for {self.workers(self.cluster.min_workers)}; the cluster has {self.supply()}..."

    def not_met(self) -> TrainingError:
        cluster = self.cluster
        return TrainingError(
            f"Waited {cluster.wait_seconds:g} s for {self.workers(cluster.min_workers)}; the cluster has "
            f"{self.supply()}. Lower cluster.workers, or raise cluster.wait_seconds."
        )

    def supply(self) -> str:
        """What the cluster has of each thing that is needed."""
        total, free = ray.cluster_resources(), ray.available_resources()
        parts = [
            f"{total.get(name, 0):g} {name}{'s' * (name in ('CPU', 'GPU') and total.get(name) != 1)}"
            + (f" ({free.get(name, 0):g} free)" if free.get(name, 0) < total.get(name, 0) else "")
            for name in (*self._scarce, "CPU")
        ]
        if self.cluster.accelerator_type:
            kinds = sorted(name.partition(":")[2] for name in total if name.startswith("accelerator_type:"))
            parts.append(f"the accelerator types {', '.join(kinds)}" if kinds else "no accelerator type")
        return " and ".join(parts)
