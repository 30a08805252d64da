"""`submit` and `k8s`, which send a run to a cluster from elsewhere."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain.api.stored_run import settings_of
from raytrain.config.loading import ConfigSource
from raytrain.config.parsing import Origins, Override, parse_file
from raytrain.config.space import asks_for_sweep, load_sweep
from raytrain.launch.remote.job_bundle import Work, yaml_text
from raytrain.launch.remote.kuberay import manifests
from raytrain.launch.remote.options import ManifestOptions
from raytrain.launch.remote.patches import patched
from raytrain.launch.remote.submission import Submitted, submit_job
from raytrain.tracking.terminal import Terminal

FileOrMapping = str | os.PathLike[str] | Mapping[str, Any]
Layers = FileOrMapping | Sequence[FileOrMapping] | None


def submit(
    config: ConfigSource,
    *overrides: Override,
    address: str | None = None,
    working_dir: str | os.PathLike[str] | None = None,
    runtime_env: Layers = None,
    wait: bool = True,
    retries: int = 0,
    fresh: bool = False,
    allow_change: bool = False,
    sweep: bool = False,
    trust: bool = False,
    quiet: bool = False,
) -> Submitted:
    """Trains or resumes a run as a job on the Ray cluster whose dashboard is at `address`.

    It sends the settings, the files that they name and the modules that they import, and all of `working_dir` if given.
    It shows the job's progress and returns the run's status, with `job_id`. An interrupt leaves the job running.
    A driver that is killed or lost is started again, up to `retries` times. With `sweep`, the job is a sweep.
    """
    settings = _work(config, overrides, sweep, trust)
    environment: dict[str, Any] = functools.reduce(patched, map(dict, _mappings(runtime_env)), {})
    folder = None if working_dir is None else Path(working_dir)
    return submit_job(
        settings, address, folder, environment, wait, retries, Terminal(quiet), fresh=fresh, allow_change=allow_change
    )


def k8s(
    config: ConfigSource,
    *overrides: Override,
    patch: Layers = None,
    prepare: bool = False,
    allow_change: bool = False,
    sweep: bool = False,
    trust: bool = False,
    quiet: bool = False,
    **options: Any,
) -> str:
    """Returns the YAML of a RayJob and its ConfigMap. Further keywords are the command's options, such as `image`."""
    settings = _work(config, overrides, sweep, trust)
    objects = manifests(
        settings, ManifestOptions.of(options), _mappings(patch), prepare, allow_change, Terminal(quiet).note
    )
    return yaml_text(*objects)


def _work(config: ConfigSource, overrides: Sequence[Override], sweep: bool, trust: bool) -> Work:
    return (
        load_sweep(config, overrides) if sweep or asks_for_sweep(overrides) else settings_of(config, overrides, trust)
    )


def _mappings(given: Layers) -> list[Mapping[str, Any]]:
    if isinstance(given, str | os.PathLike | Mapping):
        given = [given]
    return [layer if isinstance(layer, Mapping) else parse_file(Path(layer), Origins()) for layer in given or []]
