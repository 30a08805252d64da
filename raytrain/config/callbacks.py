"""The `train.callbacks` key."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from raytrain.config.fields import as_list
from raytrain.config.section import Choice, Custom


class CallbackSettings(Choice):
    """A callback that you write yourself."""

    kind: str = ""


class CustomCallbackSettings(CallbackSettings, Custom):
    """Your own subclass of `raytrain.Callback`, called with `args`."""


def _by_name(value: Any) -> Any:
    """Names listed callbacks after their classes, and leaves out those that are set to null."""
    if not isinstance(value, dict):
        kinds = as_list(value or [])
        if not all(isinstance(kind, str) for kind in kinds):
            raise ValueError("should list module:name. With args, give each a name: {NAME: {kind: ..., args: ...}}.")
        value = {kind.rpartition(":")[2]: kind for kind in kinds}
        if len(value) < len(kinds):
            raise ValueError("has two classes of one name. Give each a name, as in {first: one:Log, second: two:Log}.")
    return {name: {"kind": each} if isinstance(each, str) else each for name, each in value.items() if each is not None}


NamedCallbacks = Annotated[dict[str, CallbackSettings], BeforeValidator(_by_name)]
