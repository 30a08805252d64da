"""Choosing tensors by name."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from pydantic import Field

from raytrain.config.section import Section, SettingError, Texts, suggestion


class Selection(Section):
    shorthand = "include"
    include: Texts = Field(
        [], description="Names of tensors or of the modules above them, with `*` as a wildcard. Unset: all."
    )
    exclude: Texts = Field([], description="Like `include`, for those to leave out.")

    def takes(self, *names: str) -> bool:
        """Whether it takes the tensor that has these names."""
        included = not self.include or any(_matches(name, self.include) for name in names)
        return included and not any(_matches(name, self.exclude) for name in names)

    def require_matches(self, names: Collection[str], key: str) -> None:
        """A misspelt pattern must not pass for one that has done its work. `key` is this section's own."""
        for part, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns:
                if not any(_matches(name, [pattern]) for name in names):
                    raise SettingError(
                        f"{key}.{part}".lstrip("."),
                        f"has {pattern!r}, which matches nothing. {_advice(pattern, names)}",
                    )


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"{each.rstrip('.')}.*") for each in patterns)


def _advice(pattern: str, names: Collection[str]) -> str:
    modules = {".".join(name.split(".")[:depth]) for name in names for depth in range(1, name.count(".") + 2)}
    if inner := sorted((module for module in modules if module.endswith(f".{pattern}")), key=len):
        return f"Did you mean {inner[0]}?"
    if (advice := suggestion(pattern, modules)).startswith("Did"):
        return advice
    return f"The names begin with: {', '.join(sorted(module for module in modules if module.count('.') < 2)[:20])}."
