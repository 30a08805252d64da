"""Runs a job through Ray Train's TorchTrainer."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.errors import TrainingError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.launcher import Launcher
from raytrain.launch.on_ray.answers import ANSWERS, UnansweredError, in_background
from raytrain.launch.on_ray.connection import Connection, connection
from raytrain.launch.on_ray.coordinator import BOARD_VARIABLE, Command, Coordinator
from raytrain.launch.on_ray.log import RayLog
from raytrain.launch.on_ray.sizing import Sizing, on_this_machine
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.folder import RunFolder
from raytrain.runs.waiting import WaitingNotice
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

if TYPE_CHECKING:
    from raytrain.launch.on_ray.capacity import Reservations
    from raytrain.launch.on_ray.trainer import DirectedTrainer

_WIND_DOWN_SECONDS = 15


class RayLauncher(Launcher):
    """Trains on a Ray cluster, or on a private instance."""

    _room: "Reservations"
    _connection: Connection

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        super().__init__(config, terminal, interrupts)
        self._log = RayLog()
        self._resources = contextlib.ExitStack()
        self._fitting: Future[Any] = Future()
        self._warm = False
        self._private_sizing: Sizing | None = None

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return self._resources

    def warm_up(self, slicing: Slicing) -> None:
        if self._warm:
            return
        self._warm = True
        self._resources.enter_context(ANSWERS.hurried_when(self.interrupts.requested))
        self._connection = self._resources.enter_context(connection())
        if private := self._connection.private:
            sizing = self._private_sizing = on_this_machine(self.config.cluster, slicing)
            private.start_for_training(sizing.workers, self.config.cluster.threads, sizing.total("GPU"))

    @contextlib.contextmanager
    def ready(self, slicing: Slicing) -> Iterator[Slices]:
        folder = os.getcwd()
        self.warm_up(slicing)
        with self._log.capturing(), self._resources:
            self.terminal.waiting(self._connection.activity)
            # Imported before any other thread starts: two threads that import at once can break each other.
            with collector_paused():
                from raytrain.launch.on_ray import capacity, first_room, supervisor, trainer, workers  # noqa: F401

            self._connection.connect()
            self.interrupts.install()  # ray.init has replaced the handler for SIGTERM.
            self._room = capacity.Reservations()
            self._resources.callback(self._release_room)
            if self._private_sizing:
                slices = first_room.take_here(self._room, self._private_sizing, self.terminal)
            else:
                slices = first_room.wait_on_cluster(self._room, self.config.cluster, slicing, self.terminal)
            os.chdir(folder)  # A second node on this machine unpacks the job's folder again, in place of the first.
            yield slices

    def run(self, job: Job) -> None:
        """Ray winds down only when `ready` ends, so that the outcome is recorded and tracked first."""
        import ray

        from raytrain.launch.on_ray.capacity import Capacity
        from raytrain.launch.on_ray.checking import NodeChecks
        from raytrain.launch.on_ray.supervisor import Supervisor

        run, own_node = RunFolder(Location(job.run)), ray.get_runtime_context().get_node_id()
        needs = self._room.needs
        self._resources.enter_context(self._log.kept_in(run.location))
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
        environment = {"env_vars": {BOARD_VARIABLE: "1"}} if self._connection.private else {}
        actor = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": own_node}, runtime_env=environment)(
            Coordinator
        )
        board = ANSWERS.awaited(actor.remote)()
        trainer = self._trainer(job, board, scratch)
        self._resources.callback(self._wind_down, trainer)
        self.interrupts.deferred = True
        self._fitting = in_background(trainer.fit)

        notice = WaitingNotice(run, job.launch)
        checks = NodeChecks(job, needs.gpus, trusted={own_node} if self._connection.private else set())
        vacancies = Capacity(self._room, checks, needs.most, self.terminal.warn)
        supervisor = Supervisor(
            needs, vacancies, board, notice, self.terminal, self.interrupts, self._require_controller
        )
        try:
            with notice.kept_up():
                supervisor.run()
        except ray.exceptions.RayError as error:
            if not self.interrupts.requested():  # A signal to the whole process group ends a private Ray too.
                raise self._ray_failed(error) from None
        except UnansweredError:
            if not self.interrupts.requested():
                raise

    def _trainer(self, job: Job, board: Any, scratch: str) -> "DirectedTrainer":
        from ray.train import RunConfig, ScalingConfig

        from raytrain.launch.on_ray.backend import ProcessGroupConfig
        from raytrain.launch.on_ray.trainer import DirectedTrainer
        from raytrain.launch.on_ray.workers import train_on_worker

        needs, timeout = self._room.needs, self.config.cluster.collective_timeout
        return DirectedTrainer(
            train_on_worker,
            board,
            self._connection,
            train_loop_config={"job": job, "board": board, "timeout": timeout},
            torch_config=ProcessGroupConfig(needs.backend, timeout),
            scaling_config=ScalingConfig(
                num_workers=needs.most, use_gpu=needs.gpus > 0, resources_per_worker=needs.bundle
            ),
            # The folder is for Ray's own bookkeeping. No checkpoint goes there.
            run_config=RunConfig(name=f"raytrain-{job.launch}", storage_path=scratch),
        )

    def _require_controller(self) -> None:
        if self._fitting.done() and (error := self._fitting.exception()):
            raise self._ray_failed(error)

    def _ray_failed(self, error: BaseException) -> TrainingError:
        self._log.write(f"{error}\n")
        first_line = str(error).strip().partition("\n")[0]
        return TrainingError(
            f"Ray failed: {first_line}\nIts log is {self._log.location}. The same command resumes the run."
        )

    def _release_room(self) -> None:
        with contextlib.suppress(UnansweredError):
            self._room.release()

    def _wind_down(self, trainer: "DirectedTrainer") -> None:
        import ray

        unanswered = contextlib.suppress(ray.exceptions.RayError, UnansweredError)
        with unanswered:
            ray.get(trainer.board.from_driver.remote(Command(action="end")), timeout=5)
            wait([self._fitting], _WIND_DOWN_SECONDS)
        # In a session that the caller keeps, they would otherwise hold their workers for good.
        with unanswered:
            if trainer.controller and not self._fitting.done():
                ANSWERS.awaited(ray.kill)(trainer.controller)
            ANSWERS.awaited(ray.kill)(trainer.board)
        trainer.abandoned.set()
        wait([self._fitting], 2)
