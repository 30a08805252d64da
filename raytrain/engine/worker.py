"""One worker's part in one attempt. A first start, a restart and a resume all take this path."""

import contextlib
import platform
import time
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.settings import Config, show
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.assembly import TrainingSpec, assemble
from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.distributed.group import Group
from raytrain.engine.job import Job, WorkerContext
from raytrain.engine.loop import Loop
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.runtime import Runtime, keep_freed_memory
from raytrain.errors import InputError
from raytrain.runs.attempts import AttemptRecord, Ending
from raytrain.runs.checkpoints import Checkpoint
from raytrain.runs.code import CodeRecord
from raytrain.runs.folder import RunFolder
from raytrain.runs.initial import read_initial
from raytrain.runs.recorder import Recorder
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.user_code.importer import importable
from raytrain.version import __version__


def run_attempt(job: Job, group: Group, link: WorkerContext) -> Ending | None:
    """Returns None if the run is to go on with other workers."""
    config = Config.model_validate(job.config)
    runtime = Runtime.of(config, group.device)
    if group.device.type == "cpu":
        keep_freed_memory()
    with importable(job.code, job.search_path), runtime.applied(), RETRY_POLICY.lasting(config.cluster.outage_seconds):
        return _Worker(job, config, runtime, group, link).run()


class _Worker:
    def __init__(self, job: Job, config: Config, runtime: Runtime, group: Group, link: WorkerContext) -> None:
        self.job, self.config, self.runtime, self.group, self.link = job, config, runtime, group, link
        self.folder = RunFolder(Location(job.run))
        self.warnings: list[str] = []

    def run(self) -> Ending | None:
        job, config, group = self.job, self.config, self.group
        dataset = Dataset.open(Location(job.data.location), config.data.cache_gb)
        checkpoint, files = self._starting_point()
        plan = TrainingSpec(config, dataset, job.code, job.slice_size, job.schedule_steps)
        training = assemble(plan, files, self.runtime, group, self.warnings.append)
        conditions = self._conditions()

        recorder = self._claim(conditions) if group.rank == 0 else None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(training.feed.close)
            if recorder:
                cleanup.callback(recorder.abandon)
                if checkpoint:
                    recorder.resume_from(checkpoint)
            del checkpoint, files
            attempt = group.broadcast_object(recorder and recorder.attempt.number)
            stops = self._stops(recorder)

            def leaves() -> bool:
                return stops() or (recorder is not None and self.link.request() == "regroup")

            loop = Loop(training, attempt, recorder, SystemMonitor(group, self.link.node), leaves)
            if self.link.reason:
                loop.report.say("restart", self.link.reason)
            for warning in self.warnings:
                loop.report.say("warning", warning)
            loop.report.say("started", self._introduction(training.state))
            ending: Ending | None = loop.fit()
            if recorder:
                if ending == "stopped" and self.link.request() == "regroup" and not stops():
                    ending = None
                with group.tracker.doing("storing"):
                    recorder.close(ending)
        # This also keeps the ranks together: some launchers end every worker once the first has left.
        agreed: Ending | None = group.broadcast_object(ending)
        group.barrier()
        return agreed

    def _starting_point(self) -> tuple[Checkpoint | None, dict[str, bytes]]:
        """Rank 0 reads and verifies the checkpoint, or else what `init` chose, and hands its files to the others."""
        checkpoint, files = None, {}
        if self.group.rank == 0:
            if (record := self.folder.record()) is None or record.id != self.job.run_id:
                raise InputError(
                    f"The worker on {self.link.node} does not find this run in {self.job.run}. "
                    "Put run.dir on S3, or on a disk that every node mounts."
                )
            with self.group.tracker.doing("storing"):
                checkpoint = self.folder.checkpoints.load_latest(self.warnings.append)
                files = checkpoint.files if checkpoint else read_initial(self.folder.location, self.job.initial)
        return checkpoint, self.group.broadcast_files(files)

    def _conditions(self) -> dict[str, Any]:
        """What equal bits depend on. Where the workers differ, every value is listed."""
        own = {
            **self.runtime.conditions(),
            "train.micro_batch_size": self.job.slice_size,
            "train.compile": self.config.train.compile,
        }
        everyone = self.group.all_gather_object(own)
        return {name: " and ".join(sorted({show(each[name]) for each in everyone})) for name in own}

    def _claim(self, conditions: dict[str, Any]) -> Recorder:
        job, attempts = self.job, self.folder.attempts
        if (previous := attempts.newest()) and self.folder.checkpoints.newest():
            for name, old in previous[1].conditions.items():
                if conditions.get(name, old) != old:
                    self.warnings.append(
                        f"{name[0].upper() + name[1:] if name.startswith('the') else name} was {old} and is now "
                        f"{conditions[name]}, so the weights will not equal an unbroken run's bit for bit."
                    )
        record = AttemptRecord(
            launch=job.launch,
            started=time.time(),
            driver=job.driver,
            config=self.config.stored_values(),
            code=CodeRecord.of(job.code),
            data=job.data,
            workers=self.group.world_size,
            slice_size=job.slice_size,
            conditions=conditions,
            versions={"python": platform.python_version(), "raytrain": __version__, "torch": torch.__version__},
        )
        return Recorder(self.folder, attempts.claim(record), job.launch, self.config.checkpoint)

    def _stops(self, recorder: Recorder | None) -> Callable[[], bool]:
        if recorder is None:
            return lambda: self.link.request() == "stop"
        deadline = float("inf")
        if seconds := self.config.train.max_seconds:
            records = filter(None, (attempt.record() for attempt in self.folder.attempts.all()))
            deadline = seconds + min(record.started for record in records if record.launch == self.job.launch)
        return lambda: self.link.request() == "stop" or recorder.stop_requested or time.time() > deadline

    def _introduction(self, state: TrainingState) -> str:
        step, size = state.progress.step, self.group.world_size
        device = "GPU" if self.group.device.type == "cuda" else "CPU"
        parameters = sum(parameter.numel() for parameter in state.model.parameters())
        return (
            f"{f'Resuming at step {step}' if step else 'Training'} on {size} {device} worker{'s' * (size > 1)}: "
            f"{parameters:,} parameters, batches of {self.config.train.batch_size} in slices of {self.job.slice_size}, "
            f"{state.progress.batches_per_epoch:,} to an epoch."
        )
