"""Lays the user's patches over a RayJob."""

import contextlib
from collections.abc import Mapping
from typing import Any

from raytrain.errors import InputError

WORKERS = "workers"
# The keys that tell the items of a patched list apart. The first that an item has counts.
_MERGE_KEYS = ("groupName", "mountPath", "name")


def patched_job(job: dict[str, Any], patch: Mapping[str, Any], groups: list[str]) -> Any:
    """Lays a patch over a RayJob. What it says of `workers` goes to each of `groups`, the job's own worker groups."""
    if unknown := patch.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise InputError(f"The patch has {min(unknown)} at its top. It is laid over a RayJob: use metadata and spec.")
    if patch.get("kind", "RayJob") != "RayJob":
        raise InputError(f"The patch is for a {patch['kind']}. It is laid over a RayJob: change or remove its kind.")
    spec = patch.get("spec")
    cluster = spec.get("rayClusterSpec") if isinstance(spec, dict) else None
    if isinstance(cluster, dict) and isinstance(items := cluster.get("workerGroupSpecs"), list):
        spread = [each for item in items for each in _for_each_group(item, groups)] if groups else None
        patch = {**patch, "spec": {**patch["spec"], "rayClusterSpec": {**cluster, "workerGroupSpecs": spread}}}
    return patched(job, dict(patch))


def _for_each_group(item: Any, groups: list[str]) -> list[Any]:
    if isinstance(item, dict) and item.get("groupName") == WORKERS:
        return [{**item, "groupName": name} for name in groups]
    return [item]


def patched(base: Any, patch: Any, path: str = "") -> Any:
    """Lays a patch over a value. Mappings merge, null removes a key, and a list's items merge by name or are added."""
    if isinstance(base, dict | list) and type(base) is not type(patch):
        shape = "keys and values" if isinstance(base, dict) else "a list"
        raise InputError(f"In the patch, {path} should hold {shape}, not {patch!r}. Correct it.")
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = patched(merged.get(key), value, f"{path}.{key}".lstrip("."))
        return merged
    if isinstance(base, list) and path.endswith("nodeSelectorTerms"):
        # Any one term admits a node, so a term that was merely added would lift the others.
        return [patched(ours, theirs, f"{path}[]") for ours in base for theirs in patch]
    if isinstance(base, list):
        return _patched_list(base, patch, path)
    return patch


def _patched_list(base: list[Any], patch: list[Any], path: str) -> list[Any]:
    merged = list(base)
    for item in patch:
        key = next((key for key in _MERGE_KEYS if isinstance(item, dict) and key in item), None)
        index = next(
            (index for index, old in enumerate(base) if key and isinstance(old, dict) and old.get(key) == item[key]),
            None,
        )
        if index is not None:
            merged[index] = patched(merged[index], item, f"{path}[{item[key]}]")
        elif path.endswith(("workerGroupSpecs", "containers")) and not _is_whole(item):
            known = ", ".join(f"{name}: {old[name]}" for old in base for name in _MERGE_KEYS if name in old)
            raise InputError(f"In the patch, an item of {path} is neither whole nor one of ours. Give it `{known}`.")
        elif item not in merged:
            merged.append(item)
    return merged


def _is_whole(item: Any) -> bool:
    """Returns whether an item is a container or a worker group that can stand by itself."""
    return isinstance(item, dict) and ({"name", "image"} <= set(item) or {"groupName", "maxReplicas"} <= set(item))


def pod_specs(job: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the specs of the Ray pods, the head's first. Refuses a job that a patch has left malformed."""
    with contextlib.suppress(KeyError, TypeError, IndexError, AttributeError):
        cluster = job["spec"]["rayClusterSpec"]
        pods = [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", []))]
        if job["metadata"] and all(map(_is_well_formed, pods)):
            return pods
    raise InputError("The patch leaves the job without whole pods. Compare it with what `raytrain k8s` prints alone.")


def _is_well_formed(pod: dict[str, Any]) -> bool:
    main = pod["containers"][0]
    items = [*pod["containers"], *pod.get("volumes", []), *main.get("env", []), *main.get("volumeMounts", [])]
    return all(isinstance(item, dict) for item in items)
