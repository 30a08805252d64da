"""Runs a job through Ray Train's TorchTrainer."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.errors import InputError, TrainingError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.launcher import Launcher
from raytrain.launch.on_ray.board import Board, Orders
from raytrain.launch.on_ray.connection import connected
from raytrain.launch.on_ray.log import RayLog
from raytrain.runs.folder import RunFolder
from raytrain.runs.waiting import WaitingNotice
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

if TYPE_CHECKING:
    from raytrain.launch.on_ray.needs import Needs
    from raytrain.launch.on_ray.room import Room

_WIND_DOWN_SECONDS = 15


class RayLauncher(Launcher):
    _needs: "Needs"
    _room: "Room"

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        super().__init__(config, terminal, interrupts)
        self.workers = config.cluster.max_workers
        self._log = RayLog()
        self._afterwards = contextlib.ExitStack()
        self._fitting: Future[None] = Future()
        self._private = False

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        cluster, folder = self.config.cluster, os.getcwd()
        with self._log.capturing(), connected(cluster, self.terminal.waiting) as self._private, self._afterwards:
            self.interrupts.install()  # ray.init has replaced the handler for SIGTERM.
            # Imported before any other thread starts: two threads that import at once can break each other.
            with collector_paused():
                from raytrain.launch.on_ray import needs, room, supervisor, trainer, workers  # noqa: F401

            self._needs = needs.Needs.of(cluster)
            self._room = room.Room(self._needs)
            self._afterwards.callback(self._room.release)
            self._wait_for_room()
            os.chdir(folder)  # A second node on this machine unpacks the job's folder again, in place of the first.
            yield

    def run(self, job: Job) -> None:
        """Ray winds down only when `ready` ends, so that the outcome is recorded and tracked first."""
        import ray

        from raytrain.launch.on_ray.checking import NodeChecks
        from raytrain.launch.on_ray.supervisor import Supervisor
        from raytrain.launch.on_ray.vacancies import Vacancies

        run, own_node = RunFolder(Location(job.run)), ray.get_runtime_context().get_node_id()
        self._afterwards.enter_context(self._log.kept_in(run.location))
        scratch = self._afterwards.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
        board = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": own_node})(Board).remote()
        self._afterwards.callback(self._wind_down, board)
        self.interrupts.deferred = True
        # On the main thread, fit() would take Ctrl-C for itself and abort without a save.
        threading.Thread(target=self._fit, args=(job, board, scratch), name="raytrain-fit", daemon=True).start()

        notice = WaitingNotice(run, job.launch)
        checks = NodeChecks(job, self._needs.gpus, trusted={own_node} if self._private else set())
        vacancies = Vacancies(self._room, checks, self.workers, self.terminal.warn)
        supervisor = Supervisor(
            self._needs, vacancies, board, notice, self.terminal, self.interrupts, self._require_controller
        )
        try:
            with notice.kept_up():
                supervisor.run()
        except ray.exceptions.RayError as error:
            if not self.interrupts.requested():  # A signal to the whole process group ends a private Ray too.
                raise self._ray_failed(error) from None

    def _wait_for_room(self) -> None:
        import ray

        needs, cluster, started = self._needs, self.config.cluster, time.monotonic()
        if self._private and needs.fit_in(ray.cluster_resources()) < cluster.min_workers:
            raise InputError(
                f"There is no room for {needs.workers(cluster.min_workers)}: this machine has {needs.supply()}. "
                "Ask for less under cluster, or set RAY_ADDRESS to a larger cluster."
            )
        announced = False
        while not self._room.places():
            if (waited := time.monotonic() - started) > max(cluster.wait_seconds, 1):
                raise needs.not_met()
            if waited > 2 and not announced:
                announced = True
                self.terminal.waiting(needs.waiting())
            time.sleep(0.1)

    def _fit(self, job: Job, board: Any, scratch: str) -> None:
        from ray.train import RunConfig, ScalingConfig

        from raytrain.launch.on_ray.backend import Backend
        from raytrain.launch.on_ray.trainer import DirectedTrainer
        from raytrain.launch.on_ray.workers import train_on_worker

        cluster, gpus = self.config.cluster, self._needs.gpus
        timeout = cluster.collective_timeout
        scaling = ScalingConfig(num_workers=self.workers, use_gpu=gpus > 0, resources_per_worker=self._needs.bundle)
        try:
            trainer = DirectedTrainer(
                train_on_worker,
                train_loop_config={"job": job.to_bytes().decode(), "board": board, "timeout": timeout},
                # NCCL refuses two ranks on one GPU.
                torch_config=Backend(backend="nccl" if gpus == 1 else "gloo", timeout_s=int(timeout.total_seconds())),
                scaling_config=scaling,  # type: ignore[arg-type]  # mypy sees Ray Train 1.
                # The folder is for Ray's own bookkeeping. No checkpoint goes there.
                run_config=RunConfig(name=f"raytrain-{job.launch}", storage_path=scratch),  # type: ignore[arg-type]
            )
            trainer.board = board
            trainer.fit()
            self._fitting.set_result(None)
        except BaseException as error:
            self._fitting.set_exception(error)

    def _require_controller(self) -> None:
        if self._fitting.done() and (error := self._fitting.exception()):
            raise self._ray_failed(error)

    def _ray_failed(self, error: BaseException) -> TrainingError:
        self._log.write(f"{error}\n")
        first_line = str(error).strip().partition("\n")[0]
        return TrainingError(
            f"Ray failed: {first_line}\nIts log is {self._log.location}. The same command resumes the run."
        )

    def _wind_down(self, board: Any) -> None:
        import ray

        with contextlib.suppress(ray.exceptions.RayError):
            news = ray.get(board.from_driver.remote(Orders(action="end")), timeout=5)
            if not wait([self._fitting], _WIND_DOWN_SECONDS).done and news.controller:
                ray.kill(news.controller.actor)
            ray.kill(board)
