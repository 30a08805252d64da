"""Loads the settings of a command, whose CONFIG may be a run folder in place of a file."""

import os
from collections.abc import Mapping, Sequence

from raytrain.config.checking import check_stored
from raytrain.config.environment import variables_in
from raytrain.config.loading import ConfigSource, load_config, load_stored_config
from raytrain.config.parsing import Origins, Override, parse_overrides
from raytrain.config.settings import Config
from raytrain.errors import InputError
from raytrain.launch.remote.job_bundle import texts_in
from raytrain.redaction import is_masked
from raytrain.runs.folder import SWEEP_FILE, RunFolder
from raytrain.storage.location import Location


def stored_run(config: ConfigSource) -> RunFolder | None:
    """Returns the run that CONFIG names, if it names one."""
    if isinstance(config, Mapping):
        return None
    run = RunFolder(Location.of(config))
    if not run.location.is_local:
        return RunFolder.open(config)
    if os.path.exists((run.location / SWEEP_FILE).url):
        raise InputError(f"{run} holds a sweep. Type its `raytrain sweep` command again, or name one of its trials.")
    return run if os.path.exists((run.location / "run.json").url) else None


def settings_of(config: ConfigSource, overrides: Sequence[Override], trust: bool) -> Config:
    """Loads a config, or the settings and the code that a run was last trained with."""
    if (run := stored_run(config)) is None:
        return load_config(config, overrides)
    record = run.record()
    assert record is not None
    _, attempt = run.attempts.newest() or (None, None)
    stored = check_stored((attempt or record).config, run)
    if not trust:
        _require_harmless(stored, run)
    values = stored.values()
    if is_masked(stored.tracking.uri or ""):
        values["tracking"]["uri"] = None
    code = attempt.code.load(run.location) if attempt and attempt.code else None
    return load_stored_config(values, run.location.url, code.sources if code else {}, overrides)


def first_folder(config: ConfigSource, settings: Config, overrides: Sequence[Override]) -> str | None:
    """Returns where a stored run was first launched, if its data's relative paths lead somewhere only from there."""
    run = stored_run(config)
    record = run.record() if run else None
    if record and record.folder and "data" not in parse_overrides(overrides, Origins()):
        names = [text for _, text in texts_in(settings.data.values()) if text and not os.path.exists(text)]
        if any(os.path.exists(os.path.join(record.folder, name)) for name in names):
            return record.folder
    return None


def _require_harmless(stored: Config, run: RunFolder) -> None:
    advice = "If you trust the run, pass --trust (in Python, trust=True)."
    if references := stored.references():
        raise InputError(f"{run} names the code {' and '.join(references)}, and training would run that code. {advice}")
    if names := variables_in(stored.values()):
        raise InputError(f"{run} puts the variable {names[0]} into an address, which would send its value. {advice}")
