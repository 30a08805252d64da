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
    argument_texts,
    is_found_by_the_job,
    modules,
    other_inputs,
    settings_text,
)
from raytrain.launch.remote.key_files import has_key_name, holds_keys
from raytrain.storage.disk import files_below
from raytrain.storage.filesystems import explained

MAX_BYTES = 500 << 20  # Ray takes 512 MiB.
_LEFT_OUT = [".*", "__pycache__/", "/prepared/", "mlflow.db*", "mlartifacts/", "mlruns/", "checkpoints/"]
_LEFT_OUT += ["*.safetensors", "*.ckpt", "*.pt", "*.pth"]
# A folder that holds one of these is a run, prepared data or a virtual environment.
_MARKERS = ({"run.json", "attempts"}, {"manifest.json", "schema.json"}, {"pyvenv.cfg"})

Rules = list[tuple[Path, GitIgnoreSpec]]


@contextlib.contextmanager
def staged(
    config: Config, working_dir: Path | None, excludes: list[str], note: Callable[[str], None]
) -> Iterator[tuple[Path, int]]:
    """A temporary folder of links for Ray to upload, and its size. What the config names is sent, ignored or not."""
    if working_dir and not working_dir.is_dir():
        raise InputError(f"The working folder {working_dir} does not exist. Correct --working-dir.")
    folder = Path(os.path.abspath(working_dir or "."))
    written = {CONFIG_FILE: settings_text(config).encode(), **modules(config)}
    with explained("read", str(folder)):
        chosen = [*_needed(config, folder, bool(working_dir)), *(_rest(folder, excludes, note) if working_dir else ())]
        files = {name: path for path in chosen if (name := path.relative_to(folder).as_posix()) not in written}
        size = _size_within_limit(files)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        for name in (*files, *written):
            (copy := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(files[name]) if name in files else copy.write_bytes(written[name])
        yield Path(scratch), size + sum(map(len, written.values()))


def _needed(config: Config, folder: Path, is_whole: bool) -> Iterator[Path]:
    asked = _spec(folder / ".rayignore")
    for key, path, is_key in (*_named_inputs(config, folder, is_whole), *_named_data(config, folder)):
        if is_key and not _is_asked_for(name := path.relative_to(folder).as_posix(), asked):
            raise config.mistake(
                key,
                f"would send {name}, which looks like a file of keys. Put it on the nodes, and name it by an absolute "
                f"path. To send it all the same, add the line !{name} to .rayignore.",
            )
        yield path


def _rest(folder: Path, excludes: list[str], note: Callable[[str], None]) -> list[Path]:
    asked = _spec(folder / ".rayignore")
    rules = [(folder, GitIgnoreSpec.from_lines([*_LEFT_OUT, *excludes]))]
    found = {path.relative_to(folder).as_posix(): path for path in _walk(folder, rules, ())}
    keys = [name for name, path in found.items() if not _is_asked_for(name, asked) and holds_keys(path)]
    if keys:
        names = ", ".join(keys[:10]) + f" and {len(keys) - 10} more" * (len(keys) > 10)
        note(f"Left out, for the keys that they seem to hold: {names}. A line !{keys[0]} in .rayignore sends that one.")
    return [found[name] for name in sorted(found.keys() - keys)]


def _spec(file: Path) -> GitIgnoreSpec:
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
    return GitIgnoreSpec.from_lines(text.splitlines())


def _is_asked_for(name: str, rayignore: GitIgnoreSpec) -> bool:
    return rayignore.check_file(name).include is False


def _walk(folder: Path, rules: Rules, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    names = set(os.listdir(folder))
    if folder.resolve() in ancestors or (ancestors and any(marker <= names for marker in _MARKERS)):
        return
    rules = [*rules, *((folder, _spec(folder / name)) for name in (".gitignore", ".rayignore") if name in names)]
    for path in (folder / name for name in sorted(names)):
        slash = "/" * path.is_dir()
        verdicts = [spec.check_file(path.relative_to(root).as_posix() + slash).include for root, spec in rules]
        if next((ignored for ignored in reversed(verdicts) if ignored is not None), False):
            continue
        if slash:
            yield from _walk(path, rules, (*ancestors, folder.resolve()))
        elif path.is_file() and path.name not in (".gitignore", ".rayignore"):
            yield path


def _named_inputs(config: Config, folder: Path, is_whole: bool) -> Iterator[tuple[str, Path, bool]]:
    """Each file with the key that names it, and whether it seems to hold keys.

    A relative path is a file to send. An absolute one, like a URL, is looked for on the cluster.
    """
    named = [*other_inputs(config).items(), *argument_texts(config.values())]
    for key, name in named:
        path = Path(os.path.normpath(folder / name))
        if not name or name.startswith(("/", "~")) or not path.is_relative_to(folder):
            continue
        if path == folder:
            if key.startswith("data.") and not is_whole:
                raise config.mistake(key, f"is {name}, the whole folder. To send all of it, pass --working-dir .")
        elif os.path.isfile(path):
            yield key, path, holds_keys(path)
        else:
            yield from ((key, each, has_key_name(each)) for each in _files_in(path, folder))


def _files_in(path: Path, folder: Path) -> Iterator[Path]:
    """Those that are not hidden, in a folder or matching a pattern that begins with one."""
    first, *others = path.relative_to(folder).parts
    if os.path.isdir(path):
        found = (os.path.relpath(each, path) for each in files_below(str(path)))
        yield from (path / each for each in found if "/." not in f"/{each}" and (path / each).is_file())
    elif others and os.path.isdir(top := folder / first):
        matches = glob.glob("/".join(others), root_dir=top, recursive=True)
        yield from (top / each for each in matches if (top / each).is_file())


def _named_data(config: Config, folder: Path) -> Iterator[tuple[str, Path, bool]]:
    """Data may be about anything, so only a file's name says that it holds keys."""
    for split, names in config.data.sources().items():
        for name in names:
            if is_found_by_the_job(name) or os.path.isabs(os.path.expanduser(name)):
                continue
            if os.path.normpath(name).split(os.sep)[0] == "..":
                raise config.mistake(f"data.{split}", f"is {name}, outside the working folder. Move it in, or to S3.")
            try:
                sources = find_sources({split: [str(folder / name)]})[split]
                sources += resolve(config.data.companions)(config.data, sources) if config.data.companions else []
            except SettingError as error:
                raise config.mistake(f"data.{error.key}", error.problem) from None
            paths = (Path(source.location.url) for source in sources)
            inside = (path for path in paths if path.is_relative_to(folder) and path.is_file())
            yield from ((f"data.{split}", path, has_key_name(path)) for path in inside)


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
