"""Writes docs/config.md from the settings: `python -m raytrain.config.reference`."""

from collections.abc import Iterable, Iterator
from typing import Literal, get_args, get_origin

from raytrain.config.section import Choice, Section
from raytrain.config.settings import Config, show

_INTRODUCTION = """\
# Settings

`make docs` generates this page from the code. [configuring.md](configuring.md) explains files, overrides and `extends`.
"""


def reference() -> str:
    lines = [_INTRODUCTION]
    for name in Config.model_fields:
        lines += _section(name, Config.subsection(name) or Section)
    return "\n".join(lines)


def _section(name: str, section: type[Section]) -> Iterator[str]:
    yield f"## `{name}`\n"
    yield from _table(name, section, section.model_fields)
    variants: list[type[Section]] = [section]
    if issubclass(section, Choice):
        kinds = section.kinds()
        variants += dict.fromkeys(kinds.values())
        for variant in variants[1:]:
            names = ", ".join(f"`{kind}`" for kind, other in kinds.items() if other is variant)
            yield f"### `{name}.kind`: {names}\n\n{variant.__doc__}\n"
            yield from _table(name, variant, [key for key in variant.model_fields if key not in section.model_fields])
    children = {
        key: child for variant in variants for key in variant.model_fields if (child := variant.subsection(key))
    }
    children |= {
        f"{key}.NAME": child for key in section.model_fields if key == "groups" and (child := section.member(key))
    }
    for key, child in children.items():
        yield from _section(f"{name}.{key}", child)


def _table(name: str, section: type[Section], keys: Iterable[str]) -> Iterator[str]:
    rows = []
    for key in keys:
        field = section.model_fields[key]
        if section.subsection(key):
            continue
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        shown = "required" if field.is_required() else "" if default is None else f"`{show(default)}`"
        meaning = field.description or "One of the kinds below."
        if get_origin(field.annotation) is Literal:
            meaning = f"{', '.join(f'`{option}`' for option in get_args(field.annotation))}. {meaning}"
        rows.append(f"| `{name}.{key}` | {shown} | {meaning} |")
    if rows:
        yield "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows, ""])


if __name__ == "__main__":
    print(reference(), end="")
