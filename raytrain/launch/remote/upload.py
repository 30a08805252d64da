"""Chooses the files that go with a job: those that it needs, and the rest of a folder only if that is asked for."""

import contextlib
import glob
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raytrain.config.importing import resolve
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.files.sources import find_sources
from raytrain.errors import InputError
from raytrain.launch.remote.job_bundle import (
    CONFIG_FILE,
    Work,
    argument_texts,
    configs_of,
    is_found_by_the_job,
    modules,
    other_inputs,
    settings_text,
)
from raytrain.launch.remote.key_files import has_key_name, holds_keys
from raytrain.storage.disk import files_below
from raytrain.storage.filesystems import storage_errors

MAX_BYTES = 500 << 20  # Ray takes 512 MiB.
_LEFT_OUT = [".*", "__pycache__/", "/prepared/", "mlflow.db*", "mlartifacts/", "mlruns/", "checkpoints/"]
_LEFT_OUT += ["*.safetensors", "*.ckpt", "*.pt", "*.pth"]
# A folder that holds one of these is a run, prepared data or a virtual environment.
_MARKERS = ({"run.json", "attempts"}, {"manifest.json", "schema.json"}, {"pyvenv.cfg"})
_IGNORE_FILES = (".gitignore", ".rayignore")

Rules = list[tuple[Path, GitIgnoreSpec]]
"""Sets of ignore rules, each with the folder that its patterns start from."""


@contextlib.contextmanager
def staged(
    work: Work, working_dir: Path | None, excludes: list[str], note: Callable[[str], None]
) -> Iterator[tuple[Path, int]]:
    """Yields a temporary folder of links for Ray to upload, and its size in bytes."""
    if working_dir and not working_dir.is_dir():
        raise InputError(f"The working folder {working_dir} does not exist. Correct --working-dir.")
    folder = Path(os.path.abspath(working_dir or "."))
    written = {CONFIG_FILE: settings_text(work).encode(), **modules(work)}
    with storage_errors("read", str(folder)):
        paths = [path for config in configs_of(work) for path in _needed(config, folder, working_dir is not None)]
        if working_dir:
            paths += _unignored(folder, excludes, note)
        linked = {name: path for path in paths if (name := path.relative_to(folder).as_posix()) not in written}
        size = _size_within_limit(linked)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        for name in (*linked, *written):
            copy = Path(scratch, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if name in linked:
                copy.symlink_to(linked[name])
            else:
                copy.write_bytes(written[name])
        yield Path(scratch), size + sum(map(len, written.values()))


def _needed(config: Config, folder: Path, sends_all: bool) -> Iterator[Path]:
    """Yields the files that the config names, ignored or not. Refuses one that seems to hold keys."""
    rayignore = _read_rules(folder / ".rayignore")
    for key, path, has_keys in (*_named_inputs(config, folder, sends_all), *_named_data(config, folder)):
        name = path.relative_to(folder).as_posix()
        if has_keys and not _is_asked_for(name, rayignore):
            raise config.mistake(
                key,
                f"would send {name}, which looks like a file of keys. Put it on the nodes, and name it by an absolute "
                f"path. To send it all the same, add the line !{name} to .rayignore.",
            )
        yield path


def _unignored(folder: Path, excludes: list[str], note: Callable[[str], None]) -> list[Path]:
    """Returns the folder's files, without those that are ignored or seem to hold keys."""
    rayignore = _read_rules(folder / ".rayignore")
    rules = [(folder, GitIgnoreSpec.from_lines([*_LEFT_OUT, *excludes]))]
    files = {path.relative_to(folder).as_posix(): path for path in _walk(folder, rules, ())}
    keys = [name for name, path in files.items() if not _is_asked_for(name, rayignore) and holds_keys(path)]
    if keys:
        names = ", ".join(keys[:10])
        if len(keys) > 10:
            names += f" and {len(keys) - 10} more"
        note(f"Left out, for the keys that they seem to hold: {names}. A line !{keys[0]} in .rayignore sends that one.")
    return [files[name] for name in sorted(files.keys() - keys)]


def _read_rules(file: Path) -> GitIgnoreSpec:
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
    return GitIgnoreSpec.from_lines(text.splitlines())


def _is_asked_for(name: str, rayignore: GitIgnoreSpec) -> bool:
    """Returns whether a line such as `!name` matches."""
    return rayignore.check_file(name).include is False


def _walk(folder: Path, rules: Rules, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    names = set(os.listdir(folder))
    if folder.resolve() in ancestors or (ancestors and any(marker <= names for marker in _MARKERS)):
        return
    rules = rules + [(folder, _read_rules(folder / name)) for name in _IGNORE_FILES if name in names]
    for name in sorted(names):
        path = folder / name
        if _is_ignored(path, rules):
            continue
        if path.is_dir():
            yield from _walk(path, rules, (*ancestors, folder.resolve()))
        elif path.is_file() and name not in _IGNORE_FILES:
            yield path


def _is_ignored(path: Path, rules: Rules) -> bool:
    """Applies the rules as git does: the last set that matches decides."""
    slash = "/" if path.is_dir() else ""
    for root, spec in reversed(rules):
        ignored = spec.check_file(path.relative_to(root).as_posix() + slash).include
        if ignored is not None:
            return ignored
    return False


def _named_inputs(config: Config, folder: Path, sends_all: bool) -> Iterator[tuple[str, Path, bool]]:
    """Yields each file that a setting names, after that setting's key, and with whether it seems to hold keys.

    A relative path is a file to send. An absolute one, like a URL, is looked for on the cluster.
    """
    for key, name in (*other_inputs(config).items(), *argument_texts(config)):
        path = Path(os.path.normpath(folder / name))
        if not name or name.startswith(("/", "~")) or not path.is_relative_to(folder):
            continue
        if path == folder:
            if key.startswith("data.") and not sends_all:
                raise config.mistake(key, f"is {name}, the whole folder. To send all of it, pass --working-dir .")
        elif os.path.isfile(path):
            yield key, path, holds_keys(path)
        else:
            for file in filter(Path.is_file, _matches(path, folder)):
                yield key, file, has_key_name(file)


def _matches(path: Path, folder: Path) -> list[Path]:
    """Returns what is not hidden in a folder, or matches a pattern that begins with a folder."""
    if os.path.isdir(path):
        below = (os.path.relpath(file, path) for file in files_below(str(path)))
        return [path / name for name in below if "/." not in f"/{name}"]
    first, *pattern = path.relative_to(folder).parts
    root = folder / first
    if pattern and os.path.isdir(root):
        return [root / name for name in glob.glob("/".join(pattern), root_dir=root, recursive=True)]
    return []


def _named_data(config: Config, folder: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yields the data's files as `_named_inputs` does. Data may be about anything, so only its name can mark keys."""
    for split, names in config.data.sources().items():
        for name in names:
            if is_found_by_the_job(name) or os.path.isabs(os.path.expanduser(name)):
                continue
            if os.path.normpath(name).split(os.sep)[0] == "..":
                raise config.mistake(f"data.{split}", f"is {name}, outside the working folder. Move it in, or to S3.")
            try:
                sources = find_sources({split: [str(folder / name)]})[split]
                if config.data.companions:
                    sources += resolve(config.data.companions)(config.data, sources)
            except SettingError as error:
                raise config.mistake(f"data.{error.key}", error.problem) from None
            for source in sources:
                path = Path(source.location.url)
                if path.is_relative_to(folder) and path.is_file():
                    yield f"data.{split}", path, has_key_name(path)


def _size_within_limit(files: dict[str, Path]) -> int:
    sizes: Counter[str] = Counter()
    for name, path in files.items():
        sizes[name.partition("/")[0]] += path.stat().st_size
    if sizes.total() > MAX_BYTES:
        largest = ", ".join(f"{name} ({size >> 20:,} MiB)" for name, size in sizes.most_common(3) if size >> 20)
        raise InputError(
            f"The job's files take {sizes.total() >> 20:,} MiB, and Ray uploads {MAX_BYTES >> 20} at most. "
            f"The largest: {largest}. Put data on S3, and list what the job does not need in .rayignore."
        )
    return sizes.total()
