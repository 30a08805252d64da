"""Merges one tree of settings over another."""

from typing import Any

from raytrain.config.section import Choice, Section


def merge(section: type[Section] | None, old: Any, new: Any) -> Any:
    """Returns `new` over `old`, key by key. An inherited key is dropped where the new values make it meaningless."""
    if section and section.shorthand and isinstance(new, str | list):
        new = {section.shorthand: new}
    if not isinstance(new, dict):
        return new
    old = old if isinstance(old, dict) else {}
    variant = section.variant({**old, **new}) if section else None
    stale = _stale_keys(section, old, new) if section else set()
    merged = {key: value for key, value in old.items() if key not in stale}
    for key, value in new.items():
        child = variant.subsection(key) if variant else None
        # A heading with nothing under it, as left by commenting its lines out, changes nothing.
        if value is None and child and variant and variant.model_fields[key].default is not None:
            value = {}
        merged[key] = merge(child, merged.get(key), value)
    return merged


def _stale_keys(section: type[Section], old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Finds the inherited keys that the new values replace, or that belong to a kind that has been replaced."""
    before = section.variant(old)
    after = section.variant({**old, **new})
    stale: set[str] = set()
    for key, replaced in (after or section).replaces.items():
        if not isinstance(new.get(key), dict | None):
            stale.update(replaced)
    has_new_kind = "kind" in new and new["kind"] != old.get("kind")
    if has_new_kind and before and after and issubclass(section, Choice):
        stale.update(before.model_fields.keys() - after.model_fields.keys(), section.kind_specific)
    return stale
