"""What travels with a job: its settings as one file, the modules that they name, and its command."""

import os
import re
from collections.abc import Iterator
from typing import Any

from raytrain.config.data import FITTED_TOKENIZERS
from raytrain.config.environment import may_refer, variables_in
from raytrain.config.importing import code_of
from raytrain.config.settings import Config, flatten
from raytrain.data.files.sources import PYTHON_DOCS
from raytrain.launch.remote.yaml_text import yaml_text
from raytrain.user_code.credentials import require_no_credentials

CONFIG_FILE = "raytrain-job.yaml"
_NAMING_FILES = ("init.vectors", "model.name", "data.tokenizer", "data.train", "data.valid", "data.test")
_DATASET_SPLIT = re.compile(r"data\.(train|valid|test)\.")
STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"


def settings_text(config: Config, **sections: dict[str, Any]) -> str:
    """Every setting, with `extends` and the overrides worked in. So no text of the user's enters a command line."""
    stored = flatten(config.stored_values())
    for key, value in flatten(config.values()).items():
        if value != stored[key]:
            variable = re.sub(r"\W", "_", key.rpartition(".")[2]).upper()
            problem = "holds a password, a key or a signed URL, which anyone who can see the job could read."
            advice = f"Write ${{env:{variable}}} in its place, and give the nodes that variable."
            raise config.mistake(key, f"{problem} {advice if may_refer(key) else 'Remove it.'}")
    return yaml_text({name: {**values, **sections.get(name, {})} for name, values in config.values().items()})


def modules(config: Config) -> dict[str, bytes]:
    """By path below the job's folder: the user's modules that the config names, and those that they import."""
    sources = code_of(config).sources
    require_no_credentials(sources, "the job")
    return {path: text.encode() for path, text in sources.items()}


def other_inputs(config: Config) -> dict[str, str]:
    """Beside the data and the code, the names that may be local files, by the key that holds each."""
    named = {f"init.source.{index}": each.source for index, each in enumerate(config.init.source)}
    named |= {key: value for key, value in flatten(config.values()).items() if key in _NAMING_FILES}
    return {
        key: name
        for key, name in named.items()
        if isinstance(name, str) and name not in FITTED_TOKENIZERS and not is_found_by_the_job(name)
    }


def is_found_by_the_job(name: str) -> bool:
    """Whether this is no path, or one that only the nodes' variables complete."""
    return name == PYTHON_DOCS or "://" in name or bool(variables_in(name))


def argument_texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text in a tree of settings that is handed to the user's code, with its key. Any may name a file."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from argument_texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from argument_texts(item, key)
    elif isinstance(value, str) and (".args." in key or _DATASET_SPLIT.match(key)):
        yield key, value


def command(verb: str, folder: str, **flags: bool) -> str:
    """With `exec`, the driver itself gets SIGTERM, and its exit status is the job's."""
    given = [f"--{name.replace('_', '-')}" for name, is_set in flags.items() if is_set]
    return " ".join(["exec", "raytrain", verb, os.path.normpath(f"{folder}/{CONFIG_FILE}"), *given])
