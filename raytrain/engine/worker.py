"""One worker's part in one attempt. A first start, a restart and a resume all take this path."""

import contextlib
import gc
import math
import platform
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch._dynamo  # The optimizers would, but launchers import this file early, with the collector paused.

from raytrain.config.settings import Config, show
from raytrain.data.batches.base import UNKNOWN_EPOCH
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.assembly import Training, TrainingSpec, assemble
from raytrain.engine.checkpoint.frozen import FrozenFile
from raytrain.engine.checkpoint.rollback import pass_over
from raytrain.engine.distributed.group import Group
from raytrain.engine.dry_run import DryRun, needs_dry_run, require_sound
from raytrain.engine.job import Job, WorkerContext
from raytrain.engine.loop import Loop
from raytrain.engine.memory.auto_slices import fitted_slice_size
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.progress import Progress
from raytrain.engine.runtime import SUM_ORDER, Runtime
from raytrain.engine.sharding.shards import process_group_for
from raytrain.errors import InputError, TrainingError
from raytrain.heap import keep_freed_memory, return_freed_memory
from raytrain.runs.attempts import AttemptRecord, Ending
from raytrain.runs.checkpoints import Checkpoint, CheckpointName
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import SUMMARY_FILE, RunFolder
from raytrain.runs.initial import read_initial
from raytrain.runs.pieces import TensorIndex
from raytrain.runs.recorder import Recorder
from raytrain.runs.saving import PartWriter
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedFileError
from raytrain.storage.retries import RETRY_POLICY
from raytrain.user_code.importer import importable
from raytrain.version import __version__

_SLICES_IN_EITHER_ORDER = 3  # A tree adds this many from left to right.


def run_attempt(job: Job, group: Group, context: WorkerContext) -> Ending | None:
    """Trains on this rank until the attempt ends. Returns None if the run is to go on with other workers."""
    config = Config.model_validate(job.config)
    runtime = Runtime.of(config, group.device)
    if group.device.type == "cpu":
        keep_freed_memory()
    with (
        importable(job.code, job.search_path),
        runtime.applied(),
        process_group_for(config.train.shard_model),
        RETRY_POLICY.retrying_for(config.cluster.outage_seconds),
    ):
        return _Worker(job, config, runtime, group, context, RunFolder(Location(job.run))).run()


@dataclass
class _Worker:
    """Loads the starting point, claims the attempt on rank 0, and runs the loop."""

    job: Job
    config: Config
    runtime: Runtime
    group: Group
    context: WorkerContext
    folder: RunFolder
    warnings: list[str] = field(default_factory=list)
    """They wait here until the attempt has a journal."""
    recorder: Recorder | None = None
    deadline: float = math.inf
    diverged: Progress | None = None
    """Where the run stood when it diverged, until it has rolled back."""
    diverged_streams: dict[str, Any] = field(default_factory=dict)
    """Where its streams stood then."""

    def __post_init__(self) -> None:
        # Its first reading counts from here. Over one quick step, the processor would seem idle.
        self.monitor = SystemMonitor(self.group, self.context.node)

    def run(self) -> Ending | None:
        dataset = Dataset.open(Location(self.job.data.location), self.config.data.cache_gb)
        dataset.sources = [Location.of(name).url for name in self.job.sources]
        with contextlib.ExitStack() as cleanup:
            ending = self._train(self._assemble_soundest(dataset, cleanup), self.context.reason)
            while self.diverged:
                ending = self._train(self._roll_back(self.diverged, dataset, cleanup), None)
        # This also keeps the ranks together: some launchers end every worker once the first has left.
        ending = self.group.broadcast_object(ending)
        self.group.barrier()
        return ending

    def _assemble_soundest(self, dataset: Dataset, cleanup: contextlib.ExitStack) -> Training:
        """Starts from the newest checkpoint in which no rank meets a damaged piece."""
        damage: dict[CheckpointName, DamagedFileError] = {}
        while True:
            checkpoint, files = self._starting_point(damage)
            name = self.group.broadcast_object(checkpoint.name if checkpoint else None)
            try:
                return self._assemble(dataset, checkpoint, files, cleanup)
            except DamagedFileError as error:
                if name is None or error.location.parent != self.folder.checkpoints.location(name):
                    raise
                damage[name] = error.with_traceback(None)
            self.warnings.clear()
            gc.collect()  # Two models may not fit in memory.

    def _assemble(
        self, dataset: Dataset, checkpoint: Checkpoint | None, files: dict[str, bytes], cleanup: contextlib.ExitStack
    ) -> Training:
        spec = self._spec(dataset, files)
        if self.config.train.micro_batch_size == "auto":
            size = self.group.broadcast_object(self._recorded_slice_size(checkpoint))
            size = size or fitted_slice_size(spec, files, self.runtime, self.group, self.warnings.append)
            spec = replace(spec, slice_size=size)
            self.job = self.job.model_copy(update={"slice_size": size})
        conditions = self._conditions()
        is_untried = self.group.broadcast_object(self._is_untried(checkpoint))
        if is_untried and not checkpoint:  # There is nothing to protect yet, and a failure should be on record.
            self._claim_attempt(conditions, cleanup)
        if is_untried:
            spec, files = self._dry_run(spec, files)
        training = assemble(spec, files, self.runtime, self.group, self.warnings.append)
        return_freed_memory()
        self._claim_attempt(conditions, cleanup)
        if self.recorder and checkpoint:
            self.recorder.writer.resume_from(checkpoint)
        return training

    def _spec(self, dataset: Dataset, files: dict[str, bytes]) -> TrainingSpec:
        with self.group.tracker.doing("storing"):
            frozen = FrozenFile.open(self.folder.location, files)
        return TrainingSpec(self.config, dataset, self.job.code, self.job.slice_size, self.job.schedule_steps, frozen)

    def _roll_back(self, diverged: Progress, dataset: Dataset, cleanup: contextlib.ExitStack) -> Training:
        """Builds all anew from the anchor, as a resume would, and claims the next attempt for it."""
        self.group.tracker.step = None  # Building again may take as long as a start.
        gc.collect()  # Two models may not fit in memory.
        files = {}
        try:
            if self.group.rank == 0:
                with self.group.tracker.doing("storing"):
                    anchor = diverged.health.anchors[0]
                    files = self.folder.checkpoints.load(anchor, streams=self.config.train.shard_model).files
            files = self.group.broadcast_files(files)
            training = assemble(self._spec(dataset, files), files, self.runtime, self.group, self.warnings.append)
        except DamagedFileError as error:
            raise TrainingError(
                f"Training diverged at step {diverged.step}, and cannot roll back: {error.location} {error.problem} "
                "Restore it from a copy and run the same command, or start again with --fresh."
            ) from None
        return_freed_memory()
        pass_over(training.state, diverged, self.diverged_streams)
        self._close_attempt(None)
        self._claim_attempt(self._conditions(), cleanup)
        return training

    def _recorded_slice_size(self, checkpoint: Checkpoint | None) -> int | None:
        """Returns on rank 0 the slice that `auto` must keep: an earlier `auto`'s, or one that has trained."""
        newest = self.folder.attempts.newest() if self.group.rank == 0 else None
        if newest and (checkpoint or newest[1].config["train"].get("micro_batch_size") == "auto"):
            return min(newest[1].slice_size, self.config.train.batch_size)
        return None

    def _is_untried(self, checkpoint: Checkpoint | None) -> bool:
        """Returns whether the run has code that has not been through a whole dry run."""
        if not needs_dry_run(self.config):
            return False
        if checkpoint is None or checkpoint.name.step == 0:
            return True
        return CODE_FILE in checkpoint.files and checkpoint.json(CODE_FILE)["digest"] != self.job.code.digest

    def _dry_run(self, spec: TrainingSpec, files: dict[str, bytes]) -> tuple[TrainingSpec, dict[str, bytes]]:
        """Refuses a run that a restart would change. Returns what to assemble the real one from."""
        dry_run = DryRun(spec, files, self.runtime, self.group)
        require_sound(dry_run.run(), self.runtime, self.warnings.append)
        return replace(spec, rewritten=frozenset(dry_run.rewritten)), dry_run.files

    def _train(self, training: Training, reason: str | None) -> Ending | None:
        """Runs the loop. If the run diverges, it sets `diverged` and leaves the attempt open."""
        recorder = self.recorder
        attempt = self.group.broadcast_object(recorder.attempt.number if recorder else 0)
        writer = None
        if self.config.train.shard_model and not recorder:
            writer = PartWriter(self.folder.checkpoints, self.config.checkpoint, attempt)
        with (
            contextlib.closing(training.feed),
            contextlib.closing(writer) if writer else contextlib.nullcontext(),
        ):
            loop = Loop(training, attempt, recorder, self.monitor, self._should_leave, writer, self.folder)
            self._announce(loop, reason)
            result = loop.fit(self.diverged is not None, self.job.pause_step)
            if result == "diverged" and training.state.streams:
                self.diverged_streams = training.state.streams.state_dict()
        self.diverged = loop.progress if result == "diverged" else None
        if result == "diverged":
            return None
        goes_on = result == "stopped" and self._should_regroup() and not self._should_stop() and not loop.has_paused
        ending = None if goes_on else result
        self._close_attempt(ending)
        return ending

    def _announce(self, loop: Loop, reason: str | None) -> None:
        progress = loop.progress
        action = f"Resuming at step {progress.step}" if progress.step else "Training"
        if reason:
            loop.reporter.log(kind="restart", text=reason)
        if self.diverged:
            rollback = progress.rollbacks[-1]
            action = f"Rolled back to the state of step {rollback.to_step}, and going on at step {rollback.step}"
            loop.reporter.warn(
                f"Training diverged at step {rollback.step}: {rollback.cause}. Rollback {len(progress.rollbacks)} of "
                f"{self.config.train.rollbacks} leaves out the batches of steps {rollback.to_step + 1} to "
                f"{rollback.step}."
            )
        while self.warnings:
            loop.reporter.warn(self.warnings.pop(0))
        loop.reporter.log(kind="started", text=f"{action} on {self._describe(loop)}", workers=self.group.world_size)

    def _close_attempt(self, ending: Ending | None) -> None:
        if self.recorder:
            with self.group.tracker.doing("storing"):
                self.recorder.close(ending)
            self.recorder = None

    def _starting_point(
        self, damage: dict[CheckpointName, DamagedFileError]
    ) -> tuple[Checkpoint | None, dict[str, bytes]]:
        """Reads the newest checkpoint on rank 0, or else what `init` chose, and sends its files to the other ranks.

        Where the run or the checkpoint is sharded, the tensors stay in the store, and each rank reads them there.
        """
        checkpoint = None
        files = {}
        is_sharded = self.config.train.shard_model
        if self.group.rank == 0:
            self._require_run_folder()
            with self.group.tracker.doing("storing"):
                checkpoint = self.folder.checkpoints.load_latest(
                    self.warnings.append, streams=is_sharded, damage=damage
                )
                files = (
                    checkpoint.files if checkpoint else read_initial(self.folder.location, self.job.initial, is_sharded)
                )
        files = self.group.broadcast_files(files)
        if self.group.rank > 0 and (is_sharded or any(map(TensorIndex.unpack, files.values()))):
            self._require_run_folder()
        return checkpoint, files

    def _require_run_folder(self) -> None:
        record = self.folder.record()
        if record is None or record.id != self.job.run_id:
            raise InputError(
                f"The worker on {self.context.node} does not find this run in {self.job.run}. "
                "Put run.dir on S3, or on a disk that every node mounts."
            )

    def _conditions(self) -> dict[str, str]:
        """Gathers on rank 0 what equal bits depend on. Where the ranks differ, every value is listed."""
        own = {
            **self.runtime.conditions(),
            "train.micro_batch_size": self.job.slice_size,
            "train.compile": self.config.train.compile,
            "train.shard_model": self.config.train.shard_model,
        }
        pairs = self.group.reduce_object({(name, show(value)) for name, value in own.items()}, set.union)
        return {name: " and ".join(sorted(value for key, value in pairs if key == name)) for name in own}

    def _claim_attempt(self, conditions: dict[str, str], cleanup: contextlib.ExitStack) -> None:
        """Gives rank 0 its recorder, unless it has one."""
        if self.group.rank > 0 or self.recorder:
            return
        job = self.job
        self._warn_of_changes(conditions)
        record = AttemptRecord(
            launch=job.launch,
            started=time.time(),
            driver=job.driver,
            job_id=job.job_id,
            config=self.config.stored_values(),
            code=CodeRecord.of(job.code),
            data=job.data,
            workers=self.group.world_size,
            slice_size=job.slice_size,
            conditions=conditions,
            versions={"python": platform.python_version(), "raytrain": __version__, "torch": torch.__version__},
        )
        self.recorder = Recorder(self.folder, self.folder.attempts.claim(record), job.launch, self.config.checkpoint)
        cleanup.callback(self.recorder.abandon)
        (self.folder.location / SUMMARY_FILE).remove()
        self.deadline = self._find_deadline()

    def _warn_of_changes(self, conditions: dict[str, str]) -> None:
        previous = self.folder.attempts.newest()
        if not previous or not self.folder.checkpoints.newest():
            return
        before = {"train.shard_model": show(False), **previous[1].conditions}
        if self.config.train.batch_size > _SLICES_IN_EITHER_ORDER * self.job.slice_size:
            before = {SUM_ORDER: "one slice after another", **before}  # Release 0.1.0 did not record it.
        for name, old in before.items():
            if conditions.get(name, old) != old:
                subject = name.capitalize() if " " in name else name  # A setting's key keeps its case.
                self.warnings.append(
                    f"{subject} was {old} and is now {conditions[name]}, "
                    "so the weights will not equal an unbroken run's bit for bit."
                )

    def _find_deadline(self) -> float:
        """Counts `train.max_seconds` from the first attempt of this command, so that a restart does not extend it."""
        if not self.config.train.max_seconds:
            return math.inf
        records = filter(None, (attempt.record() for attempt in self.folder.attempts.all()))
        started = min(record.started for record in records if record.launch == self.job.launch)
        return started + self.config.train.max_seconds

    def _should_leave(self) -> bool:
        return self._should_stop() or self._should_regroup()

    def _should_stop(self) -> bool:
        if self.recorder and self.recorder.stop_requested:
            return True
        return self.context.request() == "stop" or time.time() > self.deadline

    def _should_regroup(self) -> bool:
        return self.group.rank == 0 and self.context.request() == "regroup"

    def _describe(self, loop: Loop) -> str:
        progress = loop.progress
        count = self.group.world_size
        device = "GPU" if self.group.device.type == "cuda" else "CPU"
        workers = "worker" if count == 1 else "workers"
        parameters = loop.state.parameter_count()
        trained = loop.freezer.trained_count(progress.step, progress.epochs_done)
        share = f"of which {trained:,} train, " if trained < parameters else ""
        if self.config.train.shard_model:
            workers += ", sharded"
        epoch = f"{progress.batches_per_epoch:,} to an epoch"
        if progress.batches_per_epoch == UNKNOWN_EPOCH:
            epoch = "from a stream of unknown length"
        return (
            f"{count} {device} {workers}: {parameters:,} parameters, {share}"
            f"batches of {self.config.train.batch_size} in slices of {self.job.slice_size}, {epoch}."
        )
