"""Chooses the files of the working folder that a job needs."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raytrain.config.importing import resolve
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.sources import PYTHON_DOCS, find_sources
from raytrain.errors import InputError
from raytrain.launch.remote.parcel import CONFIG_FILE, modules, other_inputs, settings_text
from raytrain.storage.filesystems import explained

MAX_BYTES = 500 << 20  # Ray takes 512 MiB.
_LEFT_OUT = [".*", "__pycache__/", "/prepared/", "mlflow.db*", "mlartifacts/", "mlruns/", "checkpoints/"]
_LEFT_OUT += ["*.safetensors", "*.ckpt", "*.pt", "*.pth"]
# A folder that holds one of these is a run, prepared data or a virtual environment.
_MARKERS = ({"run.json", "attempts"}, {"manifest.json", "schema.json"}, {"pyvenv.cfg"})

Rules = list[tuple[Path, GitIgnoreSpec]]


@contextlib.contextmanager
def staged(config: Config, folder: Path, excludes: list[str]) -> Iterator[tuple[Path, int]]:
    """A temporary folder of links for Ray to upload, and its size. What the config names is sent, ignored or not."""
    if not folder.is_dir():
        raise InputError(f"The working folder {folder} does not exist. Correct --working-dir.")
    written, folder = {**modules(config), CONFIG_FILE: settings_text(config).encode()}, Path(os.path.abspath(folder))
    with explained("read", str(folder)):
        rules = [(folder, GitIgnoreSpec.from_lines([*_LEFT_OUT, *excludes]))]
        chosen = [*_walk(folder, rules, ()), *_named_data(config, folder)]
        files = {name: path for path in chosen if (name := path.relative_to(folder).as_posix()) not in written}
        size = _size_within_limit(files)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        for name in (*files, *written):
            (copy := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(files[name]) if name in files else copy.write_bytes(written[name])
        yield Path(scratch), size + sum(map(len, written.values()))


def _walk(folder: Path, rules: Rules, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    names = set(os.listdir(folder))
    if folder.resolve() in ancestors or (ancestors and any(marker <= names for marker in _MARKERS)):
        return
    for name in (".gitignore", ".rayignore"):
        if name in names:
            lines = (folder / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    for path in (folder / name for name in sorted(names)):
        slash = "/" * path.is_dir()
        verdicts = [spec.check_file(path.relative_to(root).as_posix() + slash).include for root, spec in rules]
        if next((ignored for ignored in reversed(verdicts) if ignored is not None), False):
            continue
        if slash:
            yield from _walk(path, rules, (*ancestors, folder.resolve()))
        elif path.is_file() and path.name not in (".gitignore", ".rayignore"):
            yield path


def _named_data(config: Config, folder: Path) -> Iterator[Path]:
    """A relative path is a file to send. An absolute one, like a URL, is looked for on the cluster."""
    for name in other_inputs(config).values():
        if not os.path.isabs(os.path.expanduser(name)) and (
            path := Path(os.path.normpath(folder / name))
        ).is_relative_to(folder):
            yield from (each for each in (path, *path.rglob("*")) if each.is_file())
    for split, names in config.data.sources().items():
        for name in names:
            if name == PYTHON_DOCS or "://" in name or os.path.isabs(os.path.expanduser(name)):
                continue
            if os.path.normpath(name).split(os.sep)[0] == "..":
                raise config.mistake(f"data.{split}", f"is {name}, outside the working folder. Move it in, or to S3.")
            try:
                sources = find_sources({split: [str(folder / name)]})[split]
                sources += resolve(config.data.companions)(config.data, sources) if config.data.companions else []
            except SettingError as error:
                raise config.mistake(f"data.{error.key}", error.problem) from None
            paths = (Path(source.location.url) for source in sources)
            yield from (path for path in paths if path.is_relative_to(folder) and path.is_file())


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
