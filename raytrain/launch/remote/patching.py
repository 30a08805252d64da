"""Merges a site's own fields into a manifest, as kubectl's strategic merge does for built-in kinds."""

from typing import Any

from raytrain.errors import InputError

# What tells the items of a list apart. The first that an item has counts.
_IDENTITIES = ("groupName", "mountPath", "name")


def patched(base: Any, patch: Any, path: str = "") -> Any:
    """Mappings merge, and null removes a key. A list's items merge by name, and those without one are added."""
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
    if isinstance(base, list):
        return _patched_list(base, patch, path)
    return patch


def _patched_list(base: list[Any], patch: list[Any], path: str) -> list[Any]:
    merged = list(base)
    for item in patch:
        key = next((key for key in _IDENTITIES if isinstance(item, dict) and key in item), None)
        index = next((index for index, old in enumerate(base) if key and old.get(key) == item[key]), None)
        if index is not None:
            merged[index] = patched(merged[index], item, f"{path}[{item[key]}]")
        elif path.endswith(("workerGroupSpecs", "containers")) and not _is_whole(item):
            known = ", ".join(f"{name}: {old[name]}" for old in base for name in _IDENTITIES if name in old)
            raise InputError(f"In the patch, an item of {path} is neither whole nor one of ours. Give it `{known}`.")
        elif item not in merged:
            merged.append(item)
    return merged


def _is_whole(item: Any) -> bool:
    return isinstance(item, dict) and ({"name", "image"} <= set(item) or {"groupName", "maxReplicas"} <= set(item))
