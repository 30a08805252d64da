"""What every section of a config is built from."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from raytrain.config.environment import supplied


class SettingError(ValueError):
    """A mistake that a section finds in one of its keys. `problem` continues a sentence that starts with the key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key, self.problem = key, problem


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    if isinstance(value, str) and "/" in value:
        numerator, _, denominator = value.partition("/")
        try:
            return float(numerator) / float(denominator)
        except (ValueError, ZeroDivisionError):
            raise ValueError(f"should be a number, or a fraction such as 8/255, not {value!r}.") from None
    return value


_NUMBER = BeforeValidator(_number)
Count = Annotated[int, Field(ge=1), _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
Factor = Annotated[Positive, Field(le=1)]
Side = Annotated[Count, Field(le=4096)]

CUSTOM = "module:name"
REFERENCE_KEYS = ("kind", "collate")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _plain_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    def refuse(value: Any) -> None:
        raise ValueError(
            f"holds a {type(value).__name__}, and only numbers, text, lists and mappings can be stored and sent to "
            "workers. Make it inside your class."
        )

    json.dumps(arguments, default=refuse)
    return arguments


def _reference(text: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        raise ValueError(f"should be {CUSTOM}, as in my_data:collate, not {text!r}.")
    return text


def one_message(problem: str) -> WrapValidator:
    """For a key that takes several types, about each of which pydantic would complain."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(problem) from None

    return WrapValidator(validate)


LISTED = BeforeValidator(_listed)
Texts = Annotated[list[Text], LISTED]
Arguments = Annotated[dict[str, Any], AfterValidator(_plain_arguments)]
Reference = Annotated[str, AfterValidator(_reference)]


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that points from a wrong name to the nearest right one, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    return f"Did you mean {prefix}{close[0]}?" if close else f"Choose from: {', '.join(names)}."


class Section(BaseModel):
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
        """The class that checks these values, or None if they name an unknown kind."""
        return cls

    @classmethod
    def subsection(cls, key: str) -> "type[Section] | None":
        annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
        options = get_args(annotation) if type(None) in get_args(annotation) else (annotation,)
        return next((item for item in options if isinstance(item, type) and issubclass(item, Section)), None)

    @classmethod
    def member(cls, key: str) -> "type[Section] | None":
        """The section that a list or mapping under this key holds."""
        options = get_args(cls.model_fields[key].annotation)
        return next((item for item in options if isinstance(item, type) and issubclass(item, Section)), None)

    def values(self) -> dict[str, Any]:
        return self.model_dump(mode="json", serialize_as_any=True)

    def references(self) -> list[str]:
        """Every `module:name` in this section and below it."""
        own = [value for key, value in self if key in REFERENCE_KEYS and value and ":" in value]
        return own + [name for _, value in self if isinstance(value, Section) for name in value.references()]


class Choice(Section):
    """A section whose `kind` decides its other keys. A subclass with a Literal `kind` registers those kinds."""

    kind: str
    shorthand = "kind"
    kind_bound: ClassVar[tuple[str, ...]] = ("args",)
    """Keys that several kinds have, but whose value suits only the kind that it was written for."""
    target: ClassVar[str]
    """The `module:name` that implements a built-in kind. It is named, not imported, to keep torch out of here."""

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        def descendants(parent: type[Self]) -> Iterator[type[Self]]:
            for child in parent.__subclasses__():
                yield child
                yield from descendants(child)

        found = {}
        for child in descendants(cls):
            annotation = child.model_fields["kind"].annotation
            if issubclass(child, Custom):
                found[CUSTOM] = child
            elif get_origin(annotation) is Literal:
                found.update(dict.fromkeys(get_args(annotation), child))
        return found

    @classmethod
    def variant(cls, values: Any) -> type[Self] | None:
        default = cls.model_fields["kind"].default
        kind = str(values.get("kind", default) if isinstance(values, dict) else default)
        return cls.kinds().get(CUSTOM if ":" in kind else kind)

    @model_validator(mode="wrap")
    @classmethod
    def _choose(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if Choice not in cls.__bases__ or not isinstance(values, dict):
            return validate(values)
        values = {"kind": cls.model_fields["kind"].default, **values}
        if (variant := cls.variant(values)) is None:
            kind = str(values["kind"])
            raise SettingError("kind", f"cannot be {kind!r}. {suggestion(kind, cls.kinds())}")
        return variant.model_validate(values)


class Custom(Section):
    """Marks the variant of a Choice that stands for a user's own class or function."""

    args: Arguments = Field({}, description="Keyword arguments for your class or function.")

    def arguments(self) -> dict[str, Any]:
        """`args` as the user's code gets them: with the values that come from the environment."""
        arguments: dict[str, Any] = supplied(self.args, dict(self)["kind"])
        return arguments
