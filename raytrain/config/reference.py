"""Writes docs/config.md from the settings: `python -m raytrain.config.reference`."""

from collections.abc import Iterable, Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from raytrain.config.section import Choice, Section
from raytrain.config.settings import Config, show
from raytrain.config.sweep import SweepSettings

_INTRODUCTION = """\
# Settings

This page lists every key that a config can hold. It is for looking things up: [configuring.md](configuring.md) explains
how to write a config, and how `extends` and overrides work.

- A key is shown as you would type it on the command line, as in `optimizer.lr=0.01`. In a YAML file, each dot is one
  level of nesting.
- Where a section has a `kind`, that key chooses what is built. The section's first table holds for every kind, and the
  table under a kind's heading adds the keys that only that kind has. The kind `module:name` stands for
  [your own class or function](own-code.md).
- An empty default means that the key is unset, which you can also write as `null`. The sentence that starts with
  "Unset" says what happens then. A shipped config, or the kind of task, may give a key another default.
- A **step** is one pass of the training loop over a global batch, and a **row** is one example in that batch. A
  **slice** is a micro-batch. A **phase** is a part of the step with its own parameters and optimizer, such as a GAN's
  generator. [architecture.md](architecture.md#terms) defines these terms in full.

`make docs` generates this page from the code in `raytrain/config`.
"""


def reference() -> str:
    lines = [_INTRODUCTION]
    for name in Config.model_fields:
        lines += _section(name, Config.subsection(name) or Section)
    lines += _section("sweep", SweepSettings)
    return "\n".join(lines)


def _section(name: str, section: type[Section]) -> Iterator[str]:
    """Yields the section's own keys, then those of each of its kinds, and then the sections within it."""
    yield f"## `{name}`\n\n{section.__doc__}\n"
    yield from _table(name, section, section.model_fields)
    kinds = section.kinds() if issubclass(section, Choice) else {}
    variants = dict.fromkeys(kinds.values())
    for variant in variants:
        names = _quoted(kind for kind in kinds if kinds[kind] is variant)
        yield f"### `{name}.kind`: {names}\n\n{variant.__doc__}\n"
        yield from _table(name, variant, [key for key in variant.model_fields if key not in section.model_fields])
    children = {key: owner.subsection(key) for owner in (section, *variants) for key in owner.model_fields}
    if "groups" in section.model_fields:
        children["groups.NAME"] = section.item_section("groups")
    for key, child in children.items():
        if child:
            yield from _section(f"{name}.{key}", child)


def _table(name: str, section: type[Section], keys: Iterable[str]) -> Iterator[str]:
    rows = [_row(f"{name}.{key}", section.model_fields[key]) for key in keys if not section.subsection(key)]
    if rows:
        yield "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows, ""])


def _row(key: str, field: FieldInfo) -> str:
    if field.is_required():
        default = "required"
    elif field.default in (None, ""):
        default = ""
    else:
        default = f"`{show(to_jsonable_python(field.default))}`"
    meaning = field.description or "One of the kinds below."
    if get_origin(field.annotation) is Literal:
        meaning += f" Choices: {_quoted(get_args(field.annotation))}."
    return f"| `{key}` | {default} | {meaning} |"


def _quoted(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    print(reference(), end="")
