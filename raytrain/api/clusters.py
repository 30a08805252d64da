"""Sending a run to a cluster from elsewhere."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.config.loading import ConfigSource, load_config
from raytrain.config.origins import Origins
from raytrain.config.parsing import Override, parse_file
from raytrain.launch.remote.kuberay import manifests
from raytrain.launch.remote.pods import Site
from raytrain.launch.remote.submission import Submitted, submit_job
from raytrain.launch.remote.yaml_text import yaml_text
from raytrain.tracking.terminal import Terminal

FileOrMapping = str | os.PathLike[str] | Mapping[str, Any] | None


def submit(
    config: ConfigSource,
    *overrides: Override,
    address: str | None = None,
    working_dir: str | os.PathLike[str] = ".",
    runtime_env: FileOrMapping = None,
    wait: bool = True,
    fresh: bool = False,
    allow_change: bool = False,
    quiet: bool = False,
) -> Submitted:
    """Trains or resumes a run as a job on the Ray cluster whose dashboard is at `address`.

    It shows the job's progress and returns the run's status, with `job_id`. An interrupt leaves the job running.
    """
    settings, environment = load_config(config, overrides), _mapping(runtime_env)
    return submit_job(
        settings, address, Path(working_dir), environment, wait, Terminal(quiet), fresh=fresh, allow_change=allow_change
    )


def k8s(
    config: ConfigSource,
    *overrides: Override,
    patch: FileOrMapping = None,
    prepare: bool = False,
    allow_change: bool = False,
    quiet: bool = False,
    **site: Any,
) -> str:
    """The YAML of a RayJob and its ConfigMap. Further keywords are the command's options, such as `image`."""
    settings = load_config(config, overrides)
    return yaml_text(*manifests(settings, Site(**site), _mapping(patch), prepare, allow_change, Terminal(quiet).note))


def _mapping(source: FileOrMapping) -> Mapping[str, Any]:
    if source is None or isinstance(source, Mapping):
        return source or {}
    return parse_file(Path(source), Origins())
