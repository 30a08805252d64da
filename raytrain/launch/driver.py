"""The driver of `raytrain train`: it plans the run, hands it to a launcher, and records and tracks how it goes."""

import contextlib
import os
import shlex
import uuid
from collections.abc import Iterator

from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.errors import InputError, Interrupted, RaytrainError
from raytrain.launch.in_process import LocalLauncher, TorchrunLauncher
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.launcher import Launcher
from raytrain.launch.on_ray.launcher import RayLauncher
from raytrain.launch.outputs import with_persistent_output
from raytrain.launch.planning import planned
from raytrain.runs.attempts import Ending
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.runs.logs import RunLog
from raytrain.runs.status import Status, final_status, read_status
from raytrain.runs.summary import store_summary
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_sync import MlflowSync
from raytrain.tracking.tensorboard import TensorBoardLogger, require_tensorboard
from raytrain.tracking.terminal import Terminal

_LAUNCHERS: dict[str, type[Launcher]] = {"ray": RayLauncher, "local": LocalLauncher, "torchrun": TorchrunLauncher}


def is_first_rank() -> bool:
    """Returns whether this process should print. Under torchrun, every rank runs the command."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def pause_step(share: float, steps: int) -> int | None:
    return max(1, round(share * steps)) if share < 1 else None


def drive(config: Config, fresh: bool, allow_change: bool, terminal: Terminal, share: float = 1) -> Status:
    """Trains or resumes a run to its end, or pauses it after that `share` of its steps, and returns its status."""
    config = with_persistent_output(config, terminal.note)
    interrupts = Interrupts()
    require_tensorboard(config)
    kind = "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else config.cluster.launcher
    launcher = _LAUNCHERS[kind](config, terminal, interrupts)
    with interrupts.handling(), _logged(terminal.log, launcher), launcher.opened():
        if isinstance(launcher, TorchrunLauncher) and launcher.rank > 0:
            launcher.follow_rank_0()
        else:
            with terminal.live():
                driver = _Driver(config, launcher, terminal)
                with interrupts.stoppable(driver.run, driver.launch):
                    driver.train(fresh, allow_change, share)
    if interrupts.signal:
        raise Interrupted(interrupts.signal)
    with RETRY_POLICY.retrying_for(config.cluster.outage_seconds):
        return final_status(read_status(RunFolder(Location.of(config.run.dir))))


@contextlib.contextmanager
def _logged(log: RunLog, launcher: Launcher) -> Iterator[None]:
    """Adds to the log what this process prints during the block, and the error that ends it."""
    with contextlib.closing(log), log.capturing(lambda line: (launcher.printer, line), echo=True):
        try:
            yield
        except RaytrainError as error:
            log.add(launcher.printer, str(error))
            raise


class _Driver:
    """One launch of a run, which may make several attempts."""

    def __init__(self, config: Config, launcher: Launcher, terminal: Terminal) -> None:
        self.config = config
        self.launcher = launcher
        self.terminal = terminal
        self.run = RunFolder(Location.of(config.run.dir))
        self.address = TrackingAddress.of(config)
        self.launch = uuid.uuid4().hex

    def train(self, fresh: bool, allow_change: bool, share: float) -> None:
        with contextlib.ExitStack() as stack:
            with planned(self.config, self.terminal, fresh, allow_change, warm_up=self.launcher.warm_up) as plan:
                if plan.finished:
                    step = read_status(self.run).step
                    self.terminal.note(
                        f"{self.run} has finished at step {step}. To train on, raise train.epochs or train.steps."
                    )
                    stack.enter_context(self._tracked())
                    return
                slices = stack.enter_context(self.launcher.ready(plan.slicing))
                job = plan.begin(self.launch, slices, self.terminal)
            job.pause_step = pause_step(share, job.schedule_steps)
            self.terminal.log.keep_in(self.run, job.first_attempt)
            stack.enter_context(self._tracked())
            self._run(job)

    def _run(self, job: Job) -> None:
        journal = JournalReader(self.run, job.first_attempt)
        try:
            with self.terminal.following(journal, 0.5 if self.run.location.is_local else 1):
                self.launcher.run(job)
        except RaytrainError as error:
            self._end("failed", str(error))
            raise
        except KeyboardInterrupt:
            self._end("stopped")
            raise
        with RETRY_POLICY.retrying_for(self.config.cluster.outage_seconds):
            self._end("stopped")  # Unless rank 0 has already said how it ended.
            status = read_status(self.run)
        if status.state == "stopped" and status.checkpoint_step is not None:
            self.terminal.note(f"Saved at step {status.checkpoint_step}. The same command resumes.")

    def _end(self, ending: Ending, error: str | None = None) -> None:
        """Records the outcome of this launch's last attempt, if it has one."""
        with contextlib.suppress(InputError):
            for attempt in reversed(self.run.attempts.all()):
                if (record := attempt.record()) and record.launch == self.launch:
                    attempt.end(ending, error)
                    store_summary(self.run, self.launch)
                    return

    @contextlib.contextmanager
    def _tracked(self) -> Iterator[None]:
        """Sends the run's journal to TensorBoard and MLflow during the block."""
        settings = self.config.tracking
        warn = self.terminal.warn
        event_files = TensorBoardLogger(self.run, warn) if settings.tensorboard else None
        delivery = MlflowSync(self.address, self.run, settings, self.launch, warn) if self.address else None
        try:
            yield
        finally:
            if event_files:
                event_files.close()
                command = shlex.join(["tensorboard", "--logdir", str(event_files.folder)])
                self.terminal.note(f"See the curves in TensorBoard: {command}")
            if delivery and (view := delivery.close()):
                self.terminal.note(f"See the curves in MLflow: {view}")
