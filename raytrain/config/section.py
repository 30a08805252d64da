"""The base classes of a config's sections, and the merging of one tree of settings over another."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, model_validator

from raytrain.config.environment import resolve_env
from raytrain.config.fields import Arguments, Texts

CUSTOM = "module:name"
"""Stands among the kinds for any class or function of the user's own."""
REFERENCE_KEYS = ("kind", "collate")
"""The keys whose value may be a `module:name`."""


class SettingError(ValueError):
    """A mistake that a section finds in one of its keys. `problem` continues a sentence that starts with the key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key
        self.problem = problem


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that points from a wrong name to the nearest right one, or else lists them all."""
    names = sorted(known)
    close = _close_matches(word, names)
    return f"Did you mean {prefix}{close[0]}?" if close else f"Choose from: {', '.join(names)}."


def _close_matches(word: str, names: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word.lower(), names, cutoff=0.7)


class Section(BaseModel):
    """A group of settings under one key. It is frozen, and refuses keys that it does not have."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    replaces: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For a key, the inherited keys that overriding it drops."""
    shorthand: ClassVar[str | None] = None
    """The key that a value in place of the whole section stands for."""

    def model_post_init(self, _: Any) -> None:
        """Before 2.14, pydantic does not build a deferred class when `values` needs it."""
        self.model_rebuild()

    @classmethod
    def variant(cls, values: Any) -> type[Self] | None:
        """Returns the class that checks these values, or None if they name an unknown kind."""
        return cls

    @classmethod
    def subsection(cls, key: str) -> "type[Section] | None":
        """Returns the section that stands under this key, if the key holds one."""
        annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
        return _first_section(get_args(annotation) if type(None) in get_args(annotation) else [annotation])

    @classmethod
    def item_section(cls, key: str) -> "type[Section] | None":
        """Returns the section of each item, if this key holds a list or mapping of sections."""
        return _first_section(get_args(cls.model_fields[key].annotation))

    def values(self) -> dict[str, Any]:
        return self.model_dump(mode="json", serialize_as_any=True)

    def references(self) -> list[str]:
        """Lists every `module:name` in this section and below it."""
        own = [value for key, value in self if key in REFERENCE_KEYS and value and ":" in value]
        return own + [name for _, value in self if isinstance(value, Section) for name in value.references()]


def _first_section(options: Iterable[Any]) -> type[Section] | None:
    return next((option for option in options if isinstance(option, type) and issubclass(option, Section)), None)


class Choice(Section):
    """A section whose `kind` decides its other keys. A subclass with a Literal `kind` registers those kinds."""

    kind: str
    shorthand = "kind"
    kind_specific: ClassVar[tuple[str, ...]] = ("args",)
    """Keys that several kinds have, but whose value suits only the kind that it was written for."""
    target: ClassVar[str]
    """The `module:name` that implements a built-in kind. It is named, not imported, to keep torch out of here."""

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """Maps each kind to the subclass that holds its settings."""
        found: dict[str, type[Self]] = {}
        for child in cls.__subclasses__():
            annotation = child.model_fields["kind"].annotation
            if issubclass(child, Custom):
                found[CUSTOM] = child
            elif get_origin(annotation) is Literal:
                found |= dict.fromkeys(get_args(annotation), child)
            found |= child.kinds()
        return found

    @classmethod
    def variant(cls, values: Any) -> type[Self] | None:
        kind = cls.model_fields["kind"].default
        if isinstance(values, dict) and "kind" in values:
            kind = str(values["kind"])
        return cls.kinds().get(CUSTOM if ":" in kind else kind)

    @model_validator(mode="wrap")
    @classmethod
    def _choose(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Hands the values of a family's base class, such as ModelSettings, to the subclass for their kind."""
        if Choice not in cls.__bases__ or not isinstance(values, dict):
            return validate(values)
        values = {"kind": cls.model_fields["kind"].default, **values}
        variant = cls.variant(values)
        if variant is None:
            kind = str(values["kind"])
            raise SettingError("kind", f"cannot be {kind!r}. {suggestion(kind, cls.kinds())}")
        return variant.model_validate(values)


class Custom(Section):
    """Marks the variant of a Choice that stands for a user's own class or function."""

    args: Arguments = Field({}, description="Keyword arguments for your class or function.")

    def arguments(self) -> dict[str, Any]:
        """Returns `args` as the user's code gets them, with the values from the environment filled in."""
        arguments: dict[str, Any] = resolve_env(self.args, dict(self)["kind"])
        return arguments


class Selection(Section):
    """Chooses some of a model's tensors by their names."""

    shorthand = "include"
    include: Texts = Field(
        [], description="The names of tensors, or of modules that hold them, with `*` as a wildcard. Unset: all."
    )
    exclude: Texts = Field([], description="The names to leave out, written like `include`.")

    def selects(self, *names: str) -> bool:
        """Whether it selects the tensor that has these names."""
        is_included = not self.include or _any_match(names, self.include)
        return is_included and not _any_match(names, self.exclude)

    def require_matches(self, names: Collection[str], key: str) -> None:
        """Refuses a pattern that matches none of the names, as a misspelt one would. `key` is this section's own."""
        for part, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns:
                if not _any_match(names, [pattern]):
                    raise SettingError(
                        f"{key}.{part}".lstrip("."),
                        f"has {pattern!r}, which matches nothing. {_pattern_advice(pattern, names)}",
                    )


def _any_match(names: Iterable[str], patterns: list[str]) -> bool:
    """A pattern matches a tensor's own name, or that of a module that holds it."""
    globs = [*patterns, *(f"{pattern.rstrip('.')}.*" for pattern in patterns)]
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _pattern_advice(pattern: str, names: Collection[str]) -> str:
    paths = [name.split(".") for name in names]
    modules = {".".join(path[: depth + 1]) for path in paths for depth in range(len(path))}
    nested = sorted((module for module in modules if module.endswith(f".{pattern}")), key=len)
    if candidates := nested or _close_matches(pattern, modules):
        return f"Did you mean {candidates[0]}?"
    outermost = sorted(module for module in modules if module.count(".") < 2)
    return f"The names begin with: {', '.join(outermost[:20])}."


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
