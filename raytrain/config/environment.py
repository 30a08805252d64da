"""Values that a config takes from the environment. `${env:NAME}` stays as text until the value is used."""

import json
import os
import re
from typing import Any

from raytrain.errors import InputError
from raytrain.redaction import REFERENCE, is_masked, is_same_setting, watch_for

_MAY_REFER = re.compile(r"(data\.(train|valid|test)|init\.(source|vectors)|tracking\.uri|.+\.args)(\..+)?")


def may_refer(key: str) -> bool:
    """Any other setting decides the result or where it goes, so its value must be on record."""
    return bool(_MAY_REFER.fullmatch(key))


def variables_in(value: Any) -> list[str]:
    return sorted(set(REFERENCE.findall(json.dumps(value))))


def supplied(value: Any, user: str, name: str = "") -> Any:
    """The value with its references filled in, and with the credentials that were masked when it was stored.

    Each of those comes from a variable that is called after its `name`. `user` says in an error what needs them.
    """
    if isinstance(value, dict):
        return {key: supplied(item, user, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        names = [name] if len(value) == 1 else [f"{name}.{index}" for index in range(len(value))]
        return [supplied(item, user, own) for item, own in zip(value, names, strict=True)]
    if not isinstance(value, str):
        return value
    if is_masked(value):
        return _unmasked(value, user, name)
    for variable in variables_in(value):
        if not os.environ.get(variable):
            raise InputError(
                f"{user} takes {name} from the variable {variable}, which is unset or empty. Set it wherever the "
                "command and its workers run."
            )
    return REFERENCE.sub(lambda match: os.environ[match[1]], value)


def _unmasked(masked: str, user: str, name: str) -> str:
    variable = "RAYTRAIN_SECRET_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    if not (value := os.environ.get(variable)) or not is_same_setting(f"args.{name}", masked, value):
        raise InputError(
            f"{user} needs {name}, which is stored as {masked} since a run keeps no credentials. "
            f"Set the variable {variable} to its whole value."
        )
    watch_for({"args": {name: value}})
    return value
