"""Calls the user's callbacks on rank 0, and tells all ranks what they ask for."""

import json
from collections.abc import Mapping
from typing import Any

from raytrain.config.importing import check_arguments, implementation, instantiate
from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.engine.building import locate_setting_errors
from raytrain.engine.distributed.group import Group
from raytrain.engine.progress import Progress
from raytrain.errors import InputError
from raytrain.rng import generators_restored, reseed
from raytrain.storage.location import Location
from raytrain.tasks.callback import Callback, Event


def callback_classes(config: Config) -> dict[str, type[Callback]]:
    """Imports the callbacks and checks their arguments, without building any."""
    classes: dict[str, type[Callback]] = {}
    for name, settings in config.train.callbacks.items():
        key = f"train.callbacks.{name}"
        with locate_setting_errors(config, f"{key}."):
            found = implementation(settings)
            if not (isinstance(found, type) and issubclass(found, Callback)):
                raise config.mistake(key, f"is {settings.kind}. Name a subclass of raytrain.Callback.")
            assert isinstance(settings, Custom)
            check_arguments(found, settings.kind, (), settings.args)
        classes[name] = found
    return classes


class Callbacks:
    """All ranks call its methods together. Their state is part of the progress, so a resume decides alike."""

    def __init__(self, config: Config, progress: Progress, group: Group, run: Location | None) -> None:
        """Without a `run`, as in a dry run, no callback is built or called."""
        self.wants_stop = False
        self._progress = progress
        self._group = group
        self._run = run
        self._seed = config.run.seed
        self._classes = callback_classes(config) if run else {}
        self._built: dict[str, Callback] = {}
        for name in self._classes if group.rank == 0 else ():
            self._built[name] = instantiate(config.train.callbacks[name], optional={})
            if name in progress.callbacks:
                self._built[name].load_state_dict(json.loads(progress.callbacks[name]))
            self._keep_state(name)

    def have(self, hook: str) -> bool:
        return any(getattr(each, hook) is not getattr(Callback, hook) for each in self._classes.values())

    def call(self, hook: str, metrics: Mapping[str, float], steers: bool = True, **details: Any) -> None:
        """Unless it `steers`, the call is one that an unbroken, longer run would not make, and leaves no trace."""
        if not self.have(hook):
            return
        assert self._run
        progress = self._progress
        requests = {}
        with self._group.tracker.doing("working"), generators_restored(self._group.device):
            for name, callback in self._built.items():
                event = Event(self._run.url, progress.step, progress.epochs_done, dict(metrics), **details)
                reseed(self._group.device, self._seed, progress.step, hook)
                getattr(callback, hook)(event)
                if steers:
                    self._keep_state(name)
                    requests[name] = event.request
        for name, request in self._group.broadcast_object(requests).items():
            if request == "finish" and hook == "on_save":
                raise InputError(f"{name} calls finish() in on_save, when its step is already saved. Call stop().")
            self.wants_stop |= request == "stop"
            if request == "finish":
                progress.finished_by = name

    def _keep_state(self, name: str) -> None:
        try:
            state = json.dumps(self._built[name].state_dict())
        except (TypeError, ValueError) as error:
            raise InputError(f"The state_dict of {name} cannot be saved: {error}. Give it numbers and texts.") from None
        self._progress.callbacks = {**self._progress.callbacks, name: state}
