"""Steers a job's pods onto spot nodes or off them, and keeps node autoscalers from evicting a pod."""

from typing import Any, Literal

from raytrain.launch.remote.options import ManifestOptions

Nodes = Literal["any", "on-demand", "spot"]

NO_EVICTION = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
# GKE and AKS mark their spot nodes with a taint as well as a label. Karpenter and EKS have only the label.
_SPOT_TAINTS = {
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_SPOT_LABELS = {"karpenter.sh/capacity-type": "spot", "eks.amazonaws.com/capacityType": "SPOT", **_SPOT_TAINTS}


def placement(nodes: Nodes, options: ManifestOptions, has_gpus: bool = False) -> dict[str, Any]:
    """Returns the fields of a pod's spec that admit it to those nodes, and to no others."""
    own = dict([options.spot_label.split("=")]) if options.spot_label else {}
    labels = own or _SPOT_LABELS
    taints = ["nvidia.com/gpu"] if has_gpus else []
    if nodes != "on-demand":
        taints += _SPOT_TAINTS | own
    spec: dict[str, Any] = {}
    if taints:
        spec["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    if nodes != "any":
        operator = "In" if nodes == "spot" else "NotIn"
        tests = [{"key": key, "operator": operator, "values": [value]} for key, value in labels.items()]
        # A node must pass every test of some term. One that lacks a label passes NotIn.
        terms = [[test] for test in tests] if nodes == "spot" else [tests]
        selector = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}
    return spec


def apart_from(labels: dict[str, str]) -> dict[str, Any]:
    """Returns the affinity that keeps a pod off the node of one with these labels, if another node has room."""
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    preferences = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}
