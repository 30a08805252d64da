"""The `raytrain prepare` command."""

from typing import Any

from raytrain.cli.arguments import AsJson, ConfigName, Overrides
from raytrain.cli.output import print_json, print_rows
from raytrain.tracking.formatting import printable


def prepare(config: ConfigName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Turn data files into shards, ahead of training.

    Example: raytrain prepare ptb-small data.train='corpus/*.txt' data.dir=s3://bucket/prepared
    """
    from raytrain.api import training

    summary = training.prepare(config, *overrides or ())
    if as_json:
        print_json(summary)
        return
    splits = summary.pop("splits")
    examples = {name: summary.pop(name) for name in list(summary) if name.endswith("example")}
    rows = {name.replace("_", " "): _text(value) for name, value in summary.items()}
    for split, counts in splits.items():
        rows[split] = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "a stream"
    print_rows(rows)
    for name, text in examples.items():
        print(f"\nThe first {name.replace('_', ' ')}, with what is trained on between ⟦ and ⟧:\n{printable(text)}")


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {item if isinstance(item, list) else _text(item)}" for name, item in value.items())
    return f"{value:.4f}" if isinstance(value, float) else str(value)
