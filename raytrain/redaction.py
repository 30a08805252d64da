"""Takes credentials out of text before it is stored or shown."""

import os
import re
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
MLFLOW_VIEW = "workflowType=machine_learning"
"""The one query that is shown: that of our own links to MLflow."""
_QUERY = re.compile(rf"(\b(?:https?|postgresql|mysql|mssql)[\w+]*://[^\s?]+)\?(?!{MLFLOW_VIEW}(?!\S))[^\s'\"]+")
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "RAY_AUTH_TOKEN",
)
# Shorter values, such as "test", are also ordinary words in paths and messages.
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    """Hides the passwords and signed queries of URLs, and the values of the usual credential variables."""
    text = _redact_urls(text)
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def redact_settings(value: Any) -> Any:
    """Hides the credentials of every URL in a tree of settings."""
    if isinstance(value, dict):
        return {key: redact_settings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item) for item in value]
    return _redact_urls(value) if isinstance(value, str) else value


def _redact_urls(text: str) -> str:
    return _QUERY.sub(r"\1?***", _USER_INFO.sub("***@", text))
