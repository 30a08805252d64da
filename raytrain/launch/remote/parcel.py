"""What travels with a job: its settings as one file, the modules that they name, and its command."""

import os
from pathlib import Path
from typing import Any

from raytrain.config.data import FITTED_TOKENIZERS
from raytrain.config.importing import code_of, custom_modules
from raytrain.config.loading import shipped_configs
from raytrain.config.settings import Config, flatten
from raytrain.launch.remote.yaml_text import yaml_text
from raytrain.storage.filesystems import explained

CONFIG_FILE = "raytrain-job.yaml"
_NAMING_FILES = ("init.vectors", "model.name", "data.tokenizer", "data.train", "data.valid", "data.test")
STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"


def settings_text(config: Config, **sections: dict[str, Any]) -> str:
    """Every setting, with `extends` and the overrides worked in. So no text of the user's enters a command line."""
    stored = flatten(config.stored_values())
    for key, value in flatten(config.values()).items():
        if value != stored[key]:
            raise config.mistake(
                key,
                "holds a password or a signed URL, which anyone who can see the job could read. Give credentials to "
                "the nodes as variables, such as MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.",
            )
    return yaml_text({name: {**values, **sections.get(name, {})} for name, values in config.values().items()})


def modules(config: Config) -> dict[str, bytes]:
    """By path below the job's folder: the Python files beside each module of the user's that the config names."""
    shipped = {str(path.parent.resolve()) for path in shipped_configs().values()}
    folders = [Path(folder) for folder in config.folders if folder not in shipped]
    found = {path: text.encode() for path, text in code_of(config).sources.items()}
    for name in custom_modules(config):
        home = next((each for each in folders if (each / f"{name}.py").is_file() or (each / name).is_dir()), None)
        if home is None:
            continue  # It is installed, or the check on the node will say that it is not.
        packages = {home / name, *(marker.parent for marker in home.glob("*/__init__.py"))}
        for path in sorted([*home.glob("*.py"), *(file for each in packages for file in each.rglob("*.py"))]):
            relative = path.relative_to(home)
            if path.is_file() and relative.parts[0] != "raytrain" and not relative.name.startswith("."):
                with explained("read", str(path)):
                    found[relative.as_posix()] = path.read_bytes()
    return found


def other_inputs(config: Config) -> dict[str, str]:
    """Beside the data and the code, the names that may be local files, by the key that holds each."""
    named = {f"init.source.{index}": each.source for index, each in enumerate(config.init.source)}
    named |= {key: value for key, value in flatten(config.values()).items() if key in _NAMING_FILES}
    return {
        key: name
        for key, name in named.items()
        if isinstance(name, str) and name not in FITTED_TOKENIZERS and "://" not in name
    }


def command(verb: str, folder: str, **flags: bool) -> str:
    """With `exec`, the driver itself gets SIGTERM, and its exit status is the job's."""
    given = [f"--{name.replace('_', '-')}" for name, is_set in flags.items() if is_set]
    return " ".join(["exec", "raytrain", verb, os.path.normpath(f"{folder}/{CONFIG_FILE}"), *given])
