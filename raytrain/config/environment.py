"""Fills in the values that a config takes from the environment. `${env:NAME}` stays as text until it is used."""

import json
import os
import re
from typing import Any

from raytrain.errors import InputError
from raytrain.redaction import REFERENCE, is_masked, is_same_setting, watch_for

_MAY_REFER = re.compile(r"(data\.(train|valid|test)|init\.(source|vectors)|tracking\.uri|.+\.args)(\..+)?")


def may_use_env(key: str) -> bool:
    """Whether this key may hold `${env:NAME}`. Any other decides the result or where it goes, so must be on record."""
    return bool(_MAY_REFER.fullmatch(key))


def variables_in(value: Any) -> list[str]:
    return sorted(set(REFERENCE.findall(json.dumps(value))))


def resolve_env(value: Any, user: str, name: str = "") -> Any:
    """Returns the value with each `${env:NAME}` filled in, and each credential that was masked when it was stored.

    Such a credential comes from a variable that is called after the value's `name`. `user` names what needs it.
    """
    if isinstance(value, dict):
        return {key: resolve_env(item, user, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        names = [name] if len(value) == 1 else [f"{name}.{index}" for index in range(len(value))]
        return [resolve_env(item, user, item_name) for item, item_name in zip(value, names, strict=True)]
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
    """Reads a masked value from its `RAYTRAIN_SECRET_` variable, which must agree with it in all but the credential."""
    variable = "RAYTRAIN_SECRET_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    value = os.environ.get(variable)
    if not value or not is_same_setting(f"args.{name}", masked, value):
        raise InputError(
            f"{user} needs {name}, which is stored as {masked} since a run keeps no credentials. "
            f"Set the variable {variable} to its whole value."
        )
    watch_for({"args": {name: value}})
    return value
