"""The options of `raytrain k8s`, which give what a manifest needs and a config does not say."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from raytrain.errors import InputError
from raytrain.version import __version__

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_LABEL_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_OBJECT_NAME = (str, rf"(?=.{{1,253}}$){_SUBDOMAIN}", "lower-case letters, digits, dots and hyphens")
_SWITCH = (bool, "True|False", "True or False")
# Each option's type, the pattern of its values, and that pattern in words.
_FORMS: dict[str, tuple[type, str, str]] = {
    "image": (str, r"[\w][\w./:@-]*", "a name such as team/raytrain:1"),
    "name": (str, rf"(?=[a-z].{{0,46}}$){_LABEL}", "up to 47 lower-case letters, digits and hyphens, a letter first"),
    "namespace": (str, rf"(?=.{{1,63}}$){_LABEL}", "up to 63 lower-case letters, digits and hyphens"),
    "secret": _OBJECT_NAME,
    "pull_secret": _OBJECT_NAME,
    "service_account": _OBJECT_NAME,
    "gpus_per_node": (int, r"[1-9]\d?", "a number from 1 to 99"),
    "memory": (str, r"[1-9]\d*(\.\d+)?[MGT]i?", "an amount such as 32Gi"),
    "spot": _SWITCH,
    "on_demand": (int, r"\d{1,4}", "a number of workers, 0 or more"),
    "spot_label": (
        str,
        rf"((?=[^/]{{1,253}}/){_SUBDOMAIN}/)?{_LABEL_VALUE}={_LABEL_VALUE}",
        "a node label with its value, such as karpenter.sh/capacity-type=spot",
    ),
    "protect_head": _SWITCH,
    "restricted": _SWITCH,
    "queue": (str, rf"(?=.{{1,63}}$){_SUBDOMAIN}", "up to 63 lower-case letters, digits, dots and hyphens"),
    "grace_seconds": (int, r"[2-9]\d|[1-9]\d{2,4}", "20 seconds or more, up to 99999"),
    "ttl_seconds": (int, r"\d{1,9}", "0 seconds or more, up to 999999999"),
    "deadline_seconds": (int, r"[1-9]\d{0,8}", "1 second or more, up to 999999999"),
    "retries": (int, r"\d{1,4}", "a number from 0 to 9999"),
}
_REPEATABLE = ("secret", "pull_secret")


@dataclass(frozen=True)
class ManifestOptions:
    """The checked options. docs/clusters.md says what each does."""

    image: str = f"raytrain:{__version__}"
    name: str | None = None
    namespace: str | None = None
    secret: str | Sequence[str] | None = None
    pull_secret: str | Sequence[str] | None = None
    service_account: str | None = None
    gpus_per_node: int | None = None
    memory: str | None = None
    spot: bool = True
    on_demand: int | None = None
    spot_label: str | None = None
    protect_head: bool = True
    restricted: bool = False
    queue: str | None = None
    grace_seconds: int = 120
    ttl_seconds: int | None = None
    deadline_seconds: int | None = None
    retries: int = 3

    @classmethod
    def of(cls, given: dict[str, Any]) -> "ManifestOptions":
        if unknown := given.keys() - _FORMS.keys():
            raise InputError(f"k8s has no option {min(unknown)}. Use one of {', '.join(_FORMS)}.")
        return cls(**given)

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            if given is not None or field.default is not None:
                for value in listed(given) if field.name in _REPEATABLE else [given]:
                    require_valid(field.name, value)
        if self.on_demand is not None and not self.spot:
            raise InputError("--on-demand puts the other workers on spot nodes, and --no-spot forbids that. Drop one.")


def require_valid(option: str, value: Any) -> None:
    kind, pattern, advice = _FORMS[option]
    if type(value) is not kind or not re.fullmatch(pattern, str(value), re.ASCII):
        raise InputError(f"{value!r} is not valid for --{option.replace('_', '-')}. Use {advice}.")


def listed(given: Any) -> list[Any]:
    """Returns the values of an option that may be repeated, each once."""
    if given is None:
        return []
    values = given if isinstance(given, list | tuple) else [given]
    return [value for index, value in enumerate(values) if value not in values[:index]]
