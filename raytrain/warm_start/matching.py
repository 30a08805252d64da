"""Finds each of a source's tensors its place in the model."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from raytrain.config.init import SourceSettings
from raytrain.config.section import SettingError
from raytrain.data.prepared.schema import Schema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.engine.checkpoint.weights import Tensors, aliases
from raytrain.warm_start.sources import Weights


def matched(
    source: SourceSettings, weights: Weights, model: nn.Module, schema: Schema, note: Callable[[str], None]
) -> Tensors:
    """The tensors to load, under the model's names. Patterns see a tensor's old name and its new one."""
    own, tied = model.state_dict(), aliases(model)
    renamed = _renamed(source, weights)
    source.require_matches({*renamed, *renamed.values()}, "")
    chosen = {new: weights.tensors[old] for old, new in renamed.items() if source.takes(old, new, *tied.get(new, ()))}
    loaded = {name: tensor for name, tensor in chosen.items() if name in own}
    if not loaded:
        raise SettingError(
            "source",
            f"is {weights.name}, and none of its tensors has a place in the model. It has {listed(chosen or renamed)}; "
            f"the model has {listed(own)}. Match them with init.rename.",
        )
    _require_same_meaning(weights, loaded, model, schema)
    if unfit := [name for name in own if name in loaded and loaded[name].shape != own[name].shape]:
        shapes = f"{tuple(loaded[unfit[0]].shape)} in {weights.name}, and {tuple(own[unfit[0]].shape)} in this model"
        raise SettingError(
            "source", f"does not fit: {unfit[0]} is {shapes}. Change the model, or {_exclusion(unfit, own)}."
        )
    for name, tensor in loaded.items():
        for other in (
            other for other in tied[name] if other > name and other in loaded and not loaded[other].equal(tensor)
        ):
            raise SettingError(
                "source", f"has different {name} and {other}, which this model ties. Untie them, or rename one away."
            )
    numbers = sum(own[name].numel() for name in {tied[name][0] for name in loaded})
    note(f"Loaded {numbers:,} numbers from {weights.name}: {listed(loaded, own)}.")
    for skipped, reason in (
        ([new for new in renamed.values() if new not in chosen], "as asked"),
        (chosen.keys() - loaded.keys(), "as the model has no such name"),
    ):
        if skipped:
            note(f"Skipped, {reason}: {listed(skipped, renamed.values())}.")
    return loaded


def listed(names: Collection[str], among: Collection[str] | None = None) -> str:
    shortest = _modules(names, among or names)
    return ", ".join(shortest[:8]) + f" and {len(shortest) - 8} more" * (len(shortest) > 8)


def _modules(names: Collection[str], among: Collection[str]) -> list[str]:
    """The fewest names that cover these tensors and no other."""
    others = {prefix for name in set(among) - set(names) for prefix in _prefixes(name)}
    return list(
        dict.fromkeys(next((each for each in _prefixes(name) if each not in others), name) for name in sorted(names))
    )


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _exclusion(names: Collection[str], among: Collection[str]) -> str:
    return f"leave those new with 'init.exclude=[{','.join(_modules(names, among)[:20])}]'"


def _renamed(source: SourceSettings, weights: Weights) -> dict[str, str]:
    """The longest beginning that fits is used. The empty one puts a prefix before every name."""
    rules = {old.rstrip(".*"): new.rstrip(".*") for old, new in source.rename.items()}
    for old in rules:
        if old and not any(old in _prefixes(name) for name in weights.tensors):
            raise SettingError(
                "rename", f"has {old!r}, which no name in {weights.name} begins with. It has {listed(weights.tensors)}."
            )
    renamed = {}
    for name in weights.tensors:
        start = next((each for each in reversed(["", *_prefixes(name)]) if each in rules), None)
        renamed[name] = (
            name if start is None else ".".join(filter(None, [rules[start], name[len(start) :].lstrip(".")]))
        )
    if len(set(renamed.values())) < len(renamed):
        raise SettingError("rename", "gives two tensors one name. Rename the other too.")
    return renamed


def _require_same_meaning(weights: Weights, loaded: Tensors, model: nn.Module, schema: Schema) -> None:
    """An embedding for other words is wrong even where its shape is right."""
    (what, ours), theirs = _names(schema), _names(weights.schema)[1]
    if not ours or not theirs or ours == theirs:
        return
    layers = list(model.named_modules(remove_duplicate=False))
    bound = [name for name, layer in layers if isinstance(layer, nn.Linear) and layer.out_features == len(ours)][-1:]
    bound += [name for name, layer in layers if isinstance(layer, nn.Embedding) and layer.num_embeddings == len(ours)]
    if unfit := [name for name in loaded if name.rpartition(".")[0] in bound]:
        reuse = (
            f"Read the text with its tokenizer, data.tokenizer={weights.name.rpartition(' at ')[0]}"
            if what == "a vocabulary"
            else "Use the same classes"
        )
        raise SettingError(
            "source",
            f"is {weights.name}, which has {what} of {len(theirs):,} that differs from this data's {len(ours):,}. "
            f"{reuse}, or {_exclusion(unfit, model.state_dict())}.",
        )


def _names(schema: Schema | None) -> tuple[str, Any]:
    if isinstance(schema, Tokenizer):
        return "a vocabulary", schema.vocabulary
    return "a list of classes", labels[1] if schema and (labels := schema.labels()) else None
