"""The launcher that runs a job through Ray Train's TorchTrainer."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.errors import InputError, TrainingError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.launcher import Launcher
from raytrain.launch.machine import unusable_gpus
from raytrain.launch.on_ray.allocation import Allocation
from raytrain.launch.on_ray.connection import Connection
from raytrain.launch.on_ray.coordinator import COORDINATOR_VARIABLE, Command, Coordinator
from raytrain.launch.on_ray.nodes import gpus_in_use, has_node_groups, node_resources
from raytrain.launch.on_ray.timeouts import RAY_CALLS, RayTimeoutError, in_background
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.driver_heartbeat import DriverHeartbeat
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

if TYPE_CHECKING:
    from raytrain.launch.on_ray.capacity import Reservations

_SHUTDOWN_SECONDS = 15
_FORWARDED = re.compile(r"\((worker \d+) pid=\d+[^)]*\) ?(.*)", re.DOTALL)


def _attribute(line: str) -> tuple[str, str]:
    """Tells the lines that Ray forwards from the workers from its own."""
    match = _FORWARDED.fullmatch(line)
    return (match[1], match[2]) if match else ("ray", line)


class RayLauncher(Launcher):
    """Trains on a Ray cluster, or on a private instance."""

    _reservations: "Reservations"
    _connection: Connection

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        super().__init__(config, terminal, interrupts)
        self._cleanup = contextlib.ExitStack()
        self._fit: Future[Any] = Future()
        self._is_warm = False
        self._local_allocation: Allocation | None = None

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return self._cleanup

    def warm_up(self, slicing: Slicing) -> None:
        if self._is_warm:
            return
        self._is_warm = True
        self._cleanup.enter_context(RAY_CALLS.short_timeout_when(self.interrupts.requested))
        self._connection = Connection(self._cleanup)
        if private := self._connection.private:
            allocation = Allocation.on_this_machine(self.config.cluster, slicing)
            private.start_for_training(allocation.workers, self.config.cluster.threads, allocation.total("GPU"))
            self._local_allocation = allocation

    @contextlib.contextmanager
    def ready(self, slicing: Slicing) -> Iterator[Slices]:
        folder = os.getcwd()
        self.warm_up(slicing)
        with self.terminal.log.capturing(_attribute, echo=False), self._cleanup:
            self.terminal.waiting(self._connection.activity)
            # Imported before any other thread starts: two threads that import at once can break each other.
            with collector_paused():
                from raytrain.launch.on_ray import capacity, supervisor, workers  # noqa: F401
                from raytrain.launch.on_ray.ray_train import trainer  # noqa: F401
            self._connection.connect()
            self._reservations = capacity.Reservations()
            self._cleanup.callback(self._release_reservations)
            if self._local_allocation:
                slices = self._reserve_on_this_machine(self._local_allocation)
            else:
                slices = self._reserve_on_cluster(slicing)
            os.chdir(folder)  # A second node on this machine unpacks the job's folder again, in place of the first.
            yield slices

    def run(self, job: Job) -> None:
        """Trains the job. Ray shuts down only when `ready` ends, so that the outcome is recorded and tracked first."""
        import ray

        from raytrain.launch.on_ray.capacity import Capacity
        from raytrain.launch.on_ray.node_checks import NodeChecks
        from raytrain.launch.on_ray.supervisor import Supervisor

        run = RunFolder(Location(job.run))
        own_node = ray.get_runtime_context().get_node_id()
        environment = {"env_vars": {COORDINATOR_VARIABLE: "1"}} if self._connection.private else {}
        actor = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": own_node}, runtime_env=environment)
        coordinator = RAY_CALLS.with_timeout(actor(Coordinator).remote)()
        trainer = self._build_trainer(job, coordinator)
        self._cleanup.callback(self._shut_down, trainer)
        self.interrupts.deferred = True
        self._fit = in_background(trainer.fit)

        trusted = {own_node} if self._connection.private else set()
        checks = NodeChecks(job, self._reservations.resources.gpus, trusted)
        capacity = Capacity(self._reservations, checks, self.terminal.warn)
        try:
            with DriverHeartbeat(run, job.launch) as heartbeat:
                Supervisor(
                    capacity, coordinator, heartbeat, self.terminal, self.interrupts, self._require_controller
                ).run()
        except ray.exceptions.RayError as error:
            if not self.interrupts.requested():  # The same signal may have ended a cluster's nodes.
                raise self._ray_failed(error) from None
        except RayTimeoutError:
            if not self.interrupts.requested():
                raise

    def _reserve_on_this_machine(self, allocation: Allocation) -> Slices:
        """Sets what to reserve on a private instance. It cannot grow, so nothing is waited for."""
        resources = replace(allocation.resources, cpus=1)  # Its CPUs count processes.
        capacity = resources.capacity_of(node_resources().values())
        if capacity < resources.min_workers:
            raise InputError(
                f"There is no room for {resources.describe(resources.min_workers)}: this machine has "
                f"{resources.describe_cluster(with_cpus=False)}. "
                "Ask for less under cluster, or set RAY_ADDRESS to a larger cluster."
            )
        if self.config.cluster.gpus_per_worker is None and (unusable := unusable_gpus()):
            self.terminal.warn(unusable)
        self._reservations.request(resources.at_most(min(capacity, allocation.workers)))
        allocation.slices.warn_of_idle_workers(resources.min_workers, self.terminal.warn)
        if explanation := allocation.explanation():
            self.terminal.note(explanation)
        return allocation.slices

    def _reserve_on_cluster(self, slicing: Slicing) -> Slices:
        """Waits until the cluster has granted the resources for `min_workers`."""
        in_use = gpus_in_use()
        allocation = Allocation.on_cluster(self.config.cluster, slicing, node_resources().values())
        allocation.slices.warn_of_idle_workers(allocation.resources.min_workers, self.terminal.warn)
        announced = False

        def is_ready() -> bool:
            nonlocal allocation
            # The nodes are counted again as they come. A cluster that scales from zero shows its GPUs only then.
            allocation = Allocation.on_cluster(self.config.cluster, slicing, node_resources().values())
            allocation.require_fractions_to_fit(may_grow=has_node_groups())
            self._reservations.request(allocation.resources)
            return self._reservations.holds_minimum() and allocation.capacity >= allocation.resources.min_workers

        def announce() -> None:
            nonlocal announced
            if not announced:
                announced = True
                self.terminal.waiting(allocation.resources.waiting_message())

        self._reservations.wait_until(is_ready, max(self.config.cluster.wait_seconds, 1), announce)
        if explanation := allocation.explanation(0 if announced else in_use):  # A long wait has outdated that count.
            self.terminal.note(explanation)
        return allocation.slices

    def _build_trainer(self, job: Job, coordinator: Any) -> Any:
        from ray.train import RunConfig, ScalingConfig

        from raytrain.launch.on_ray.backend import ProcessGroupConfig
        from raytrain.launch.on_ray.ray_train.trainer import DirectedTrainer
        from raytrain.launch.on_ray.workers import train_on_worker

        resources = self._reservations.resources
        timeout = self.config.cluster.collective_timeout
        # The folder is for Ray's own bookkeeping. No checkpoint goes there.
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
        return DirectedTrainer(
            train_on_worker,
            coordinator,
            self._connection,
            train_loop_config={"job": job, "coordinator": coordinator, "timeout": timeout},
            torch_config=ProcessGroupConfig(resources.backend, timeout),
            scaling_config=ScalingConfig(
                num_workers=resources.max_workers, use_gpu=resources.gpus > 0, resources_per_worker=resources.bundle
            ),
            run_config=RunConfig(name=f"raytrain-{job.launch}", storage_path=scratch),
        )

    def _require_controller(self) -> None:
        if self._fit.done() and (error := self._fit.exception()):
            raise self._ray_failed(error)

    def _ray_failed(self, error: BaseException) -> TrainingError:
        self.terminal.log.add("ray", str(error))
        first_line = str(error).strip().partition("\n")[0]
        return TrainingError(
            f"Ray failed: {first_line}\n`raytrain logs {self.config.run.dir}` has more. The same command resumes."
        )

    def _release_reservations(self) -> None:
        with contextlib.suppress(RayTimeoutError):
            self._reservations.release()

    def _shut_down(self, trainer: Any) -> None:
        import ray

        ignoring_ray_errors = contextlib.suppress(ray.exceptions.RayError, RayTimeoutError)
        with ignoring_ray_errors:
            ray.get(trainer.coordinator.from_driver.remote(Command(action="end")), timeout=5)
            wait([self._fit], _SHUTDOWN_SECONDS)
        # In a session that the caller keeps, they would otherwise hold their workers for good.
        with ignoring_ray_errors:
            if trainer.controller and not self._fit.done():
                RAY_CALLS.with_timeout(ray.kill)(trainer.controller)
            RAY_CALLS.with_timeout(ray.kill)(trainer.coordinator)
        trainer.abandoned.set()
        wait([self._fit], 2)
