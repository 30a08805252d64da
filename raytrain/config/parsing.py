"""Reads YAML files and `key=value` overrides into plain trees, noting where each key stands."""

import codecs
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from raytrain.config.section import REFERENCE_KEYS
from raytrain.errors import InputError
from raytrain.redaction import redact
from raytrain.user_code.lifting import Lifter
from raytrain.user_code.values import LiftError

MAX_BYTES = 1 << 20
MAX_KEYS = 10_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
_MAX_LINE = 800

Override = str | Mapping[str, Any]

_TAG = "tag:yaml.org,2002:"
_CODE_KEYS = (*REFERENCE_KEYS, "data", "model", "task", "optimizer", "schedule", "augmentation", "attack", "features")
_PLAIN_WORD = re.compile(r"[\w.+~-]*")


Key = tuple[str, ...]


@dataclass
class Origins:
    """Remembers where each setting of a config was written, so that a message can name the file and line."""

    places: dict[Key, str] = field(default_factory=dict)
    """For each key, its `file:line`, or "command line" or "argument"."""
    spellings: dict[Key, str] = field(default_factory=dict)
    """Scalars as they were typed, so that a name such as 1.10 or 007 is not read back as a number."""
    file: str | None = None
    """The config's absolute path, or a shipped config's name."""
    folders: list[str] = field(default_factory=list)
    """The folders of the config's files, where its modules may lie."""
    lifter: Lifter = field(default_factory=Lifter)
    """Names the classes and functions that were passed as values."""
    sources: dict[str, str] = field(default_factory=dict)
    """The modules that come from a run or a sweep, by path. They take the place of any files of their names."""

    def describe(self, key: Key, problem: str) -> str:
        """Words a problem with a key, led by the place where the key, or else the nearest section above it, stands."""
        known = key
        while known and known not in self.places:
            known = known[:-1]
        return f"{self.places.get(known, 'config')}: {'.'.join(key) or 'The config'} {problem}"


def shortened(line: str) -> str:
    """Cuts the middle out of a very long line. It redacts first, since half a credential would not be recognised."""
    if len(line) <= _MAX_LINE:
        return line
    line = redact(line)
    return line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE // 2]} ... {line[-_MAX_LINE // 2 :]}"


def parse_file(path: Path, origins: Origins) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is not a config. Name a YAML file.")
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the config as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a YAML file that you may read.") from None
    origins.places[()] = str(path)
    values = _YamlReader(str(path), origins, numbered=True).read(text, ())
    if not isinstance(values, dict | None):
        raise InputError(f"{path}:1: a config is a mapping of sections, such as `data:` and `model:`.")
    return values or {}


def parse_overrides(overrides: Iterable[Override], origins: Origins) -> dict[str, Any]:
    """Builds one tree from `key=value` strings, and from mappings whose keys may be dotted."""
    tree: dict[str, Any] = {}
    overrides = list(overrides)
    if len(overrides) > MAX_KEYS:
        raise InputError(f"There are {len(overrides):,} overrides, and the limit is {MAX_KEYS:,}. Check the command.")
    for override in overrides:
        if isinstance(override, Mapping):
            for name, value in override.items():
                key = tuple(str(name).split("."))
                _insert(tree, key, _from_python(value, key, origins))
        else:
            _insert(tree, *_from_command_line(override, origins))
    return tree


def _from_command_line(override: str, origins: Origins) -> tuple[Key, Any]:
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"{shortened(repr(override))} is not an override. Write key=value, as in optimizer.lr=0.01.")
    _require_shallow(key)
    origins.places.update({key[:length]: "command line" for length in range(len(key), 0, -1)})
    is_yaml = text.startswith(("[", "{", '"', "'")) or (_PLAIN_WORD.fullmatch(text) and text.strip("-."))
    is_template = key[-1] == "template" and text.startswith(("{", "["))
    if is_yaml and not is_template:
        return key, _YamlReader(f"command line ({name})", origins, numbered=False).read(text, key)
    # Anything else is text as it stands: YAML would cut a path at " #" and split it at ": ".
    return key, text or None


def _require_shallow(key: Key) -> None:
    if len(key) > MAX_DEPTH:
        raise InputError(f"{shortened('.'.join(key))} has over {MAX_DEPTH} levels. Make it smaller.")


def _from_python(value: Any, key: Key, origins: Origins) -> Any:
    """Converts a value that was passed in Python to what YAML could hold. A class becomes its `module:name`."""
    _require_shallow(key)
    origins.places[key] = "argument"
    origins.spellings.pop(key, None)
    if isinstance(value, Mapping):
        return {str(name): _from_python(item, (*key, str(name)), origins) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_python(item, (*key, str(index)), origins) for index, item in enumerate(value)]
    if _names_code(key) and not isinstance(value, str | int | float | None):
        try:
            return origins.lifter.reference(value)
        except LiftError as error:
            raise InputError(origins.describe(key, str(error))) from None
    if type(value).__module__ == "numpy" and not value.shape:
        return value.item()
    return str(value) if isinstance(value, Path) else value


def _names_code(key: Key) -> bool:
    """Whether this key, or the list that it is an item of, may hold a class or a function."""
    owner = key[-2] if key[-1].isdecimal() and len(key) > 1 else key[-1]
    return "args" not in key and (owner in _CODE_KEYS or "callbacks" in key[-2:])


def _insert(tree: dict[str, Any], key: Key, value: Any) -> None:
    """Sets a value in the tree, merging mappings. A section that was given as just its kind keeps that kind."""
    for part in key[:-1]:
        given = tree.get(part)
        if not isinstance(given, dict):
            tree[part] = {"kind": given} if part in _CODE_KEYS and isinstance(given, str) else {}
        tree = tree[part]
    if isinstance(value, dict) and isinstance(tree.get(key[-1]), dict):
        for name, item in value.items():
            _insert(tree[key[-1]], (name,), item)
    else:
        tree[key[-1]] = value


class _TooManyKeysError(Exception):
    """Ends the reading of a file that is no config."""


class _CountingComposer(Composer):
    """A YAML composer that stops at the first key too many, since scanning a huge file is slow."""

    keys = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if isinstance(parent, MappingNode) and index is None:
            self.keys += 1
        if self.keys > MAX_KEYS:
            raise _TooManyKeysError
        return super().compose_node(parent, index)


class _YamlReader:
    """Converts YAML text to plain values within the limits on size, and records each key's line in `origins`."""

    def __init__(self, name: str, origins: Origins, numbered: bool) -> None:
        self.name = name
        self.origins = origins
        self.numbered = numbered
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.Composer = _CountingComposer
        self.count = 0

    def read(self, text: str, key: Key) -> Any:
        try:
            node = self.yaml.compose(text)
            return None if node is None else self._value(node, key)
        except MarkedYAMLError as error:
            mark: Any = error.problem_mark or error.context_mark
            advice = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Check indents and quotes."
            raise InputError(f"{self._place(mark.line)}: this is not YAML: {error.problem}. {advice}") from None
        except YAMLError as error:
            raise InputError(f"{self.name}: this is not YAML: {str(error).splitlines()[0]}. Save as UTF-8.") from None
        except _TooManyKeysError:
            raise InputError(
                f"{self.name} has over {MAX_KEYS:,} keys, so it is no config. Name a smaller one."
            ) from None
        except RecursionError:
            raise self._too_big() from None

    def _place(self, line: int) -> str:
        return f"{self.name}:{line + 1}" if self.numbered else "command line"

    def _too_big(self) -> InputError:
        return InputError(f"{self.name} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Make it smaller.")

    def _value(self, node: Node, key: Key) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(key) > MAX_DEPTH:
            raise self._too_big()
        tag = str(node.tag).removeprefix(_TAG)
        if tag not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value"):
            place = self._place(node.start_mark.line)
            raise InputError(f"{place}: {'.'.join(key)} has the tag {tag}. Configs hold plain values; remove it.")
        if isinstance(node, MappingNode):
            return self._mapping(node, key)
        if isinstance(node, SequenceNode):
            return [self._value(item, (*key, str(index))) for index, item in enumerate(node.value)]
        self.origins.spellings[key] = node.value
        try:
            return node.value if tag in ("str", "timestamp", "value") else self.yaml.constructor.construct_object(node)
        except (ValueError, KeyError):
            return node.value

    def _mapping(self, node: MappingNode, key: Key) -> dict[str, Any]:
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        # Merged anchors go first, so that the mapping's own keys win.
        for name_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = name_node.start_mark.line
            name = name_node.value
            if not isinstance(name, str):
                raise InputError(f"{self._place(line)}: a list or mapping stands where a key should. Write key: value.")
            if name == "<<" and isinstance(value_node, MappingNode):
                values.update(self._value(value_node, key))
                continue
            if name in lines:
                raise InputError(
                    f"{self._place(line)}: {'.'.join((*key, name))} is already set on line {lines[name] + 1}. Keep one."
                )
            lines[name] = line
            self.origins.places[(*key, name)] = self._place(line)
            values[name] = self._value(value_node, (*key, name))
        return values
