"""The dry run before step 1: it trains, saves and resumes in memory, and finds what a restart would lose."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from raytrain.collector import old_objects_spared
from raytrain.config.settings import Config
from raytrain.engine.assembly import TrainingSpec, assemble
from raytrain.engine.attributes import Attributes, attributes_of
from raytrain.engine.checksum import checksum
from raytrain.engine.distributed.group import Group
from raytrain.engine.loop import Loop
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.progress import ARCHITECTURE_FILE, STATE_FILE
from raytrain.engine.runtime import Runtime
from raytrain.errors import InputError
from raytrain.nested import UnsavableError
from raytrain.runs.checkpoints import MODEL_FILE, OPTIMIZER_FILE, TASK_FILE

Files = dict[str, bytes]

_SAVE_IT = "Return it from your task's state_dict(), or keep it in a buffer or in get_extra_state()."
_OPT_OUT = "Or set train.exact=false, and give up equal weights after a restart."


@dataclass(frozen=True)
class Verdict:
    """Says what a dry run has found."""

    fault: str | None = None
    """Why a restart would change the result, and the way out."""
    doubt: str | None = None
    """What else a restart might change."""


@dataclass(frozen=True)
class _Outcome:
    """Holds what rank 0 has after the step that follows a save."""

    digest: str
    """Stands for the weights, the optimizers' state and the loss."""
    attributes: Attributes


def needs_dry_run(config: Config) -> bool:
    """Returns whether the run has code in it that raytrain's own tests have not seen."""
    callbacks = config.train.references()  # They take no part in a step.
    return any(name not in callbacks for name in config.references()) or bool(config.model.package)


class DryRun:
    """Trains two steps with a save between them, evaluates, and trains the second again on a task that is built anew.

    All ranks take part, so it tries what the run will do. Nothing is written, and nothing is compiled.
    """

    def __init__(self, spec: TrainingSpec, files: Files, runtime: Runtime, group: Group) -> None:
        self.files = files
        """What the run should start from: the same state, even if the user's code hands out one model twice."""
        self.rewritten: set[str] = set()
        """The parameters that a forward pass has written."""
        self._spec = spec
        self._runtime = runtime
        self._group = group

    def run(self) -> Verdict:
        """Returns the same verdict on all ranks."""
        with old_objects_spared():
            try:
                return self._compare()
            except UnsavableError as error:
                raise InputError(str(error)) from None
            finally:
                gc.collect()  # Two models may not fit in memory.
                self._group.tracker.pop_timing()

    def _compare(self) -> Verdict:
        if 0 in (self._spec.config.train.steps, self._spec.config.train.epochs):
            with self._loop(self.files) as loop:
                self._keep_start(loop)
                self._evaluate(loop)
            return Verdict()
        while True:
            known = len(self.rewritten)
            saved, before, unbroken = self._train_unbroken()
            if len(self.rewritten) == known:  # Otherwise the ranks have drifted apart, and it is tried again.
                break
        resumed = self._train_resumed(saved)
        changed = [name for name, value in unbroken.attributes.items() if before.get(name) != value]
        lost = [name for name in changed if resumed.attributes.get(name) != unbroken.attributes[name]]
        if not self._group.broadcast_object(bool(lost) or resumed.digest != unbroken.digest):
            return Verdict()
        again = self._train_resumed(saved)  # What differs between two resumes is not due to the restart.
        return self._group.broadcast_object(self._judge(unbroken, resumed, again, lost))

    def _judge(self, unbroken: _Outcome, resumed: _Outcome, again: _Outcome, lost: list[str]) -> Verdict:
        repeatable = [name for name, value in resumed.attributes.items() if again.attributes.get(name) == value]
        lost = [name for name in lost if name not in resumed.attributes or name in repeatable]
        if counters := [name for name in lost if not unbroken.attributes[name].is_collection]:
            return Verdict(f"A restart would lose {_listed(counters)}, which training changes. {_SAVE_IT} {_OPT_OUT}")
        if resumed.digest != again.digest:
            fault = (
                "The same step gave two different results, so a restart would change the weights. Draw random numbers "
                "only from the global generators of torch, NumPy and Python, in your Dataset's transforms too, and "
                "keep no state in a global variable."
            )
            if self._runtime.device.type == "cuda" and not self._runtime.strict:
                return Verdict(doubt=f"{fault} A kernel that is not deterministic may also be the cause.")
            return Verdict(f"{fault} {_OPT_OUT}")
        if resumed.digest != unbroken.digest:
            lost = lost or [name for name in repeatable if unbroken.attributes.get(name) != resumed.attributes[name]]
            if lost:
                return Verdict(f"A restart would lose {_listed(lost)}, and change the weights. {_SAVE_IT} {_OPT_OUT}")
            return Verdict(
                "A restart would change the weights, so some state is not saved. Look for a random generator of your "
                f"Dataset's own, or for state that your optimizer's state_dict() leaves out. {_OPT_OUT}"
            )
        if lost:
            return Verdict(doubt=f"A restart loses {_listed(lost)}. That matters if training reads it. {_SAVE_IT}")
        return Verdict()

    def _train_unbroken(self) -> tuple[Files, Attributes, _Outcome]:
        with self._loop(self.files) as loop:
            for runner in (updater.runner for updater in loop.state.updaters):
                if loop.state.passes:
                    runner.run_pass = self._watching(loop)(runner.run_pass)  # type: ignore[method-assign]
                else:
                    runner.phase = replace(runner.phase, loss=self._watching(loop)(runner.phase.loss))
            self._keep_start(loop)
            if loop.progress.step + 1 < loop.last_step:
                self._step(loop)
            saved = loop.state.in_memory()
            before = attributes_of(loop.state.mutable)
            outcome = self._finish(loop)
            self._evaluate(loop)
        return saved, before, outcome

    def _keep_start(self, loop: Loop) -> None:
        if STATE_FILE not in self.files:
            self.files = loop.state.in_memory((MODEL_FILE, TASK_FILE, ARCHITECTURE_FILE).__contains__)

    def _evaluate(self, loop: Loop) -> None:
        """Scores one batch and draws the samples. The ranks then share which parameters they have seen written."""
        with self._watching(loop):
            for split in (*loop.config.eval.scheduled, *loop.validator.splits)[:1]:
                loop.validator.evaluate(split, split)
        self.rewritten = self._group.broadcast_object(self._group.reduce_object(self.rewritten, set.union))

    def _train_resumed(self, saved: Files) -> _Outcome:
        gc.collect()
        with self._loop(saved) as loop:
            return self._finish(loop)

    def _finish(self, loop: Loop) -> _Outcome:
        self._step(loop)
        own = loop.progress.metrics.get("train/loss"), loop.state.digest((MODEL_FILE, OPTIMIZER_FILE))
        return _Outcome(repr(self._group.all_gather_object(own)), attributes_of(loop.state.mutable))

    def _step(self, loop: Loop) -> None:
        loop.step()
        self._group.tracker.step = None  # Building again may take as long as a start.

    def _loop(self, files: Files) -> contextlib.AbstractContextManager[Loop]:
        config = self._spec.config
        train = config.train.model_copy(update={"compile": False, "cuda_graphs": False})
        eager = config.model_copy(update={"train": train})
        spec = replace(self._spec, config=eager, rewritten=frozenset(self.rewritten))
        return short_loop(spec, files, self._runtime, self._group)

    @contextlib.contextmanager
    def _watching(self, loop: Loop) -> Iterator[None]:
        """Notes the parameters that the block writes."""
        parameters = loop.state.mutable.parameters
        before = {name: _checksum(each) for name, each in parameters.items() if name not in loop.state.mutable.sharded}
        with loop.state.passes.read_only() if loop.state.passes else contextlib.nullcontext():
            yield
        self.rewritten |= {name for name, old in before.items() if not _checksum(parameters[name]).equal(old)}


def require_sound(verdict: Verdict, runtime: Runtime, warn: Callable[[str], None]) -> None:
    """Refuses a run that would break the promise of `train.exact`."""
    if runtime.exact and verdict.fault:
        raise InputError(verdict.fault)
    if runtime.exact and verdict.doubt:
        warn(verdict.doubt)


@contextlib.contextmanager
def short_loop(spec: TrainingSpec, files: Files, runtime: Runtime, group: Group) -> Iterator[Loop]:
    """Builds a loop that writes nothing, logs every step, and evaluates only one batch."""
    config = spec.config
    sections = {
        "eval": config.eval.model_copy(update={"max_batches": 1}),
        "log": config.log.model_copy(update={"every_steps": 1}),
    }
    training = assemble(replace(spec, config=config.model_copy(update=sections)), files, runtime, group, lambda _: None)
    with contextlib.closing(training.feed):
        yield Loop(training, 0, None, SystemMonitor(group, ""), lambda: False)


def _checksum(parameter: Tensor) -> Tensor:
    return checksum(parameter.detach().to_dense().resolve_conj())


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + more
