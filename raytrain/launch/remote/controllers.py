"""Fits a patched RayJob to the rules of KubeRay's operator and Kueue's webhook, which its definition does not hold."""

from collections.abc import Callable
from typing import Any

from raytrain.errors import InputError
from raytrain.launch.remote.options import ManifestOptions, require_valid
from raytrain.launch.remote.patches import patched, pod_specs

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_ELASTIC = {"metadata": {"annotations": {"kueue.x-k8s.io/elastic-job": "true"}}}
_MAX_QUEUED_GROUPS = 16  # Kueue takes 18 sets of pods, the head and the submitter among them.


def fit_to_kuberay(job: dict[str, Any], options: ManifestOptions) -> Any:
    """Refuses what the operator would, and makes the submitter agree with the patches."""
    require_valid("name", job["metadata"].get("name"))
    spec = job["spec"]
    if not spec.get("shutdownAfterJobFinishes") and spec.get("ttlSecondsAfterFinished"):
        raise InputError("The patch turns shutdownAfterJobFinishes off, and --ttl-seconds needs it. Drop one.")
    mode = spec.get("submissionMode", "K8sJobMode")
    if mode == "SidecarMode" and options.restricted:
        raise InputError(
            "The patch sets SidecarMode, whose container can have no securityContext, and --restricted needs one. "
            "Remove submissionMode from the patch."
        )
    if mode != "K8sJobMode":
        return patched(job, {"spec": {"submitterPodTemplate": None, "submitterConfig": None}})
    # As KubeRay's own submitter does, this one follows an image that a patch gives the head.
    image = pod_specs(job)[0]["containers"][0].get("image")
    for container in spec.get("submitterPodTemplate", {}).get("spec", {}).get("containers", []):
        if container.get("image") == options.image:
            container["image"] = image
    return job


def fit_to_kueue(job: dict[str, Any], options: ManifestOptions, note: Callable[[str], None]) -> Any:
    """For a job that names a queue, refuses what Kueue would, and has it admit a job that autoscales."""
    if QUEUE_LABEL not in job["metadata"].get("labels", {}):
        return job
    require_valid("queue", job["metadata"]["labels"][QUEUE_LABEL])
    spec = job["spec"]
    cluster = spec["rayClusterSpec"]
    groups = [group.get("groupName") for group in cluster.get("workerGroupSpecs", [])]
    refusals = {
        "keeps its cluster after the end. Leave shutdownAfterJobFinishes on": not spec.get("shutdownAfterJobFinishes"),
        "has a clusterSelector. Remove it": spec.get("clusterSelector"),
        "has a worker group called head. Rename it": "head" in groups,
        f"has over {_MAX_QUEUED_GROUPS} worker groups. Remove some": len(groups) > _MAX_QUEUED_GROUPS,
    }
    for problem, applies in refusals.items():
        if applies:
            raise InputError(f"Kueue takes no job that {problem} in the patch, or name no queue.")
    if options.on_demand is not None and "spot" in groups and not options.spot_label:
        note("Kueue may give the spot workers an on-demand flavor. Name the label of its spot flavor in --spot-label.")
    if not cluster.get("enableInTreeAutoscaling"):
        return job
    note(
        "The number of pods may change, so this is an elastic job. That needs Kueue 0.18, or the feature gate "
        "ElasticJobsViaWorkloadSlices. Without either, set cluster.workers to one number."
    )
    return patched(job, _ELASTIC)
