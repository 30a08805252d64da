"""The job bundle: a job's settings as one YAML file, the modules and files that they name, and its command."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from raytrain.config.data import FITTED_TOKENIZERS
from raytrain.config.environment import may_use_env, variables_in
from raytrain.config.importing import code_of
from raytrain.config.settings import Config, flatten
from raytrain.config.space import Sweep
from raytrain.data.files.sources import PYTHON_DOCS
from raytrain.errors import InputError
from raytrain.redaction import redact_settings
from raytrain.user_code.credentials import require_no_credentials

CONFIG_FILE = "raytrain-job.yaml"
STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"
_FILE_KEYS = ("init.vectors", "data.tokenizer", "data.chat_template", "data.train", "data.valid", "data.test")
_DATASET_SPLIT = re.compile(r"data\.(train|valid|test)\.")
# The strings that YAML can hold without quotes, and as a block.
_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z/][\w./:@=+ -]*", re.IGNORECASE | re.ASCII)
_BLOCK = re.compile(r"[^\s][ -~\n]*\n")

Work = Config | Sweep
"""What a job is to train."""


def configs_of(work: Work) -> list[Config]:
    """Returns configs that between them name all the files and the code that the job needs."""
    return work.examples if isinstance(work, Sweep) else [work]


def settings_text(work: Work, **sections: dict[str, Any]) -> str:
    """Returns every setting as YAML, with `sections` laid over them, so that none has to enter a command line."""
    for config in configs_of(work):
        _require_no_credentials(config)
    if isinstance(work, Config):
        return yaml_text({name: {**values, **sections.get(name, {})} for name, values in work.values().items()})
    file = work.file_values(**sections)
    if redact_settings(file) != file:
        raise InputError("The config holds a password or a key that the command overrides. Remove it from the file.")
    return yaml_text(file)


def _require_no_credentials(config: Config) -> None:
    stored = flatten(config.stored_values())
    for key, value in flatten(config.values()).items():
        if value != stored[key]:
            variable = re.sub(r"\W", "_", key.rpartition(".")[2]).upper()
            problem = "holds a password, a key or a signed URL, which anyone who can see the job could read."
            advice = f"Write ${{env:{variable}}} in its place, and give the nodes that variable."
            raise config.mistake(key, f"{problem} {advice if may_use_env(key) else 'Remove it.'}")


def modules(work: Work) -> dict[str, bytes]:
    """Returns the user's modules that the config names, and those that they import, by path in the job's folder."""
    sources = {path: text for config in configs_of(work) for path, text in code_of(config).sources.items()}
    require_no_credentials(sources, "the job")
    return {path: text.encode() for path, text in sources.items()}


def other_inputs(config: Config) -> dict[str, str]:
    """Returns the names that may be local files, besides the data's sources and the code, by dotted key."""
    named = {f"init.source.{index}": init.source for index, init in enumerate(config.init.source)}
    named |= {key: value for key, value in flatten(config.values()).items() if key in _FILE_KEYS}
    if base := config.model.base():
        named["model.name"] = base
    return {
        key: name
        for key, name in named.items()
        if isinstance(name, str) and name not in FITTED_TOKENIZERS and not is_found_by_the_job(name)
    }


def is_found_by_the_job(name: str) -> bool:
    """Returns whether this is no path, or one that only the nodes' variables complete."""
    return name == PYTHON_DOCS or "://" in name or bool(variables_in(name))


def texts_in(value: Any, *keys: str | int) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yields every string in nested settings, with the keys and list indices that lead to it."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from texts_in(item, *keys, str(name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts_in(item, *keys, index)


def argument_texts(config: Config) -> Iterator[tuple[str, str]]:
    """Yields every string that is handed to the user's code, with its dotted key. Any may name a file."""
    for keys, text in texts_in(config.values()):
        key = ".".join(name for name in keys if isinstance(name, str))
        if ".args." in key or _DATASET_SPLIT.match(key):
            yield key, text


def command(verb: str, folder: str, prefix: Sequence[str] = (), **flags: bool) -> str:
    """Returns the job's entrypoint. With `exec`, the program itself gets SIGTERM, and its exit status is the job's."""
    given = [f"--{name.replace('_', '-')}" for name, is_set in flags.items() if is_set]
    return " ".join(["exec", *prefix, "raytrain", verb, os.path.normpath(f"{folder}/{CONFIG_FILE}"), *given])


class _Representer(SafeRepresenter):
    """Quotes any string that could be read as something else, and writes no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style: str | None = '"'
        if _PLAIN.fullmatch(text):
            style = None
        elif _BLOCK.fullmatch(text) and text.isascii():
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def yaml_text(*documents: Any) -> str:
    """Writes YAML in which text stays text, also for Kubernetes, which reads `no` and `1e3` by YAML 1.1's rules."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 1 << 30
    yaml.allow_unicode = False  # Escapes pass through any locale.
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = io.StringIO()
    yaml.dump_all(documents, text)
    return text.getvalue()
