"""Matches a source's tensors to the model's by name, and refuses those that do not fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor, nn

from raytrain.config.init import SourceSettings
from raytrain.config.section import SettingError
from raytrain.data.notes import Note
from raytrain.data.prepared.schema import Schema
from raytrain.data.text.tokenizers.base import tokenizer_of
from raytrain.engine.checkpoint.weights import aliases
from raytrain.models.lora import BASE_LAYER
from raytrain.nested import Tensors, from_tensors
from raytrain.warm_start.sources import Weights


def match_tensors(
    source: SourceSettings, weights: Weights, model: nn.Module, schema: Schema, note: Note, whole: Collection[str] = ()
) -> Tensors:
    """Returns the tensors to load, under the model's names. Patterns see a tensor's old name and its new one.

    In the modules that are needed `whole`, every tensor of the source's must have a place.
    """
    state = model.state_dict()
    tied = aliases(model)
    weights = replace(weights, tensors=from_tensors(weights.tensors))
    adapted = {name.replace(BASE_LAYER, "."): name for name in state}
    renamed = {old: adapted.get(new, new) for old, new in _rename(source, weights).items()}
    source.require_matches({*renamed, *renamed.values()}, "")
    chosen = {new: weights.tensors[old] for old, new in renamed.items() if source.selects(old, new, *tied.get(new, ()))}
    loaded = {name: tensor for name, tensor in chosen.items() if name in state}
    if not loaded:
        raise SettingError(
            "source",
            f"is {weights.name}, and none of its tensors has a place in the model. "
            f"It has {names_text(chosen or renamed)}; the model has {names_text(state)}. Match them with init.rename.",
        )
    _require_same_labels(weights, loaded, model, schema)
    # Extra state may be anything.
    tensors = [name for name in state if name in loaded and isinstance(state[name], Tensor)]
    if mismatched := [name for name in tensors if loaded[name].shape != state[name].shape]:
        name = mismatched[0]
        raise SettingError(
            "source",
            f"does not fit: {name} is {tuple(loaded[name].shape)} in {weights.name}, and {tuple(state[name].shape)} in "
            f"this model. Change the model, or {_exclude_advice(mismatched, state)}.",
        )
    for name, tensor in loaded.items():
        for other in tied[name]:
            if other > name and other in loaded and not loaded[other].equal(tensor):
                raise SettingError(
                    "source",
                    f"has different {name} and {other}, which this model ties. Untie them, or rename one away.",
                )
    numbers = sum(state[name].numel() for name in {tied[name][0] for name in tensors})
    note(f"Loaded {numbers:,} numbers from {weights.name}: {names_text(loaded, state)}.")
    if excluded := renamed.values() - chosen.keys():
        note(f"Skipped, as asked: {names_text(excluded, renamed.values())}.")
    if unexpected := chosen.keys() - loaded.keys():
        if lost := [name for name in unexpected if name.startswith(tuple(f"{module}." for module in whole))]:
            names = names_text(lost, renamed.values())
            raise SettingError("source", f"has {names}, and this model does not. Give it that run's settings.")
        note(f"Skipped, as the model has no such name: {names_text(unexpected, renamed.values())}.")
    return loaded


def names_text(names: Collection[str], among: Collection[str] | None = None) -> str:
    """Lists tensors for a message. A module's name stands for its tensors if all of those `among` are listed."""
    modules = _covering_prefixes(names, among or names)
    more = f" and {len(modules) - 8} more" if len(modules) > 8 else ""
    return ", ".join(modules[:8]) + more


def _covering_prefixes(names: Collection[str], among: Collection[str]) -> list[str]:
    """Returns the fewest prefixes that cover these tensors and no other."""
    taken = {prefix for name in set(among) - set(names) for prefix in _prefixes(name)}
    shortest = [next((prefix for prefix in _prefixes(name) if prefix not in taken), name) for name in sorted(names)]
    return list(dict.fromkeys(shortest))


def _prefixes(name: str) -> list[str]:
    """Turns `a.b.c` into `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _exclude_advice(names: Collection[str], among: Collection[str]) -> str:
    return f"leave those new with 'init.exclude=[{','.join(_covering_prefixes(names, among)[:20])}]'"


def _rename(source: SourceSettings, weights: Weights) -> dict[str, str]:
    """Maps old names to new ones by the longest prefix in `init.rename`. The empty prefix matches every name."""
    rules = {old.rstrip(".*"): new.rstrip(".*") for old, new in source.rename.items()}
    for old in rules:
        if old and not any(old in _prefixes(name) for name in weights.tensors):
            raise SettingError(
                "rename",
                f"has {old!r}, which no name in {weights.name} begins with. It has {names_text(weights.tensors)}.",
            )
    renamed = {}
    for name in weights.tensors:
        renamed[name] = name
        for prefix in ("", *_prefixes(name)):
            if prefix in rules:
                rest = name.removeprefix(prefix).lstrip(".")
                renamed[name] = ".".join(filter(None, [rules[prefix], rest]))
    if len(set(renamed.values())) < len(renamed):
        raise SettingError("rename", "gives two tensors one name. Rename the other too.")
    return renamed


def _require_same_labels(weights: Weights, loaded: Tensors, model: nn.Module, schema: Schema) -> None:
    """Refuses an embedding or an output layer for other tokens or classes, which is wrong even if its shape fits."""
    layers = [(name, layer) for name, layer in model.named_modules(remove_duplicate=False) if ".lora_" not in name]
    for labels_of, what, advice in (
        (_vocabulary, "a vocabulary", f"Read the text with its tokenizer, data.tokenizer={weights.origin}"),
        (_classes, "a list of classes", "Use the same classes"),
    ):
        ours = labels_of(schema)
        theirs = labels_of(weights.schema)
        if not ours or not theirs or ours == theirs:
            continue
        heads = [name for name, layer in layers if isinstance(layer, nn.Linear) and layer.out_features == len(ours)]
        tables = [name for name, layer in layers if isinstance(layer, nn.Embedding) and len(layer.weight) == len(ours)]
        if labels_of is _classes and _vocabulary(schema):  # A text model's table of two is for the sides of a pair.
            tables = []
        if mismatched := [name for name in loaded if name.rpartition(".")[0] in heads[-1:] + tables]:
            raise SettingError(
                "source",
                f"is {weights.name}, which has {what} of {len(theirs):,} that differs from this data's {len(ours):,}. "
                f"{advice}, or {_exclude_advice(mismatched, model.state_dict())}.",
            )


def _vocabulary(schema: Schema | None) -> Sequence[str]:
    tokenizer = tokenizer_of(schema)
    return tokenizer.vocabulary if tokenizer else []


def _classes(schema: Schema | None) -> Sequence[str]:
    labels = schema.labels() if schema else None
    return labels[1] if labels else []
