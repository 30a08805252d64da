"""The types of settings' values, such as numbers within a range."""

import json
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)


def _number(value: Any) -> Any:
    """Divides out a fraction such as 8/255, and refuses true and false, which pydantic would take for 1 and 0."""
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
Number = Annotated[float, Field(allow_inf_nan=False), _NUMBER]
Count = Annotated[int, Field(ge=1), _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
Factor = Annotated[Positive, Field(le=1)]
Side = Annotated[Count, Field(le=4096)]


def as_list(value: Any) -> Any:
    """Lets a single value stand for a list of one."""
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
        raise ValueError(f"should be module:name, as in my_data:collate, not {text!r}.")
    return text


def one_message(problem: str) -> WrapValidator:
    """Reports one problem for a key that takes several types, where pydantic would complain once for each."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(problem) from None

    return WrapValidator(validate)


LISTED = BeforeValidator(as_list)
Texts = Annotated[list[Text], LISTED]
Arguments = Annotated[dict[str, Any], AfterValidator(_plain_arguments)]
Reference = Annotated[str, AfterValidator(_reference)]
