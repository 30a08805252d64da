"""Trains on real gloo ranks, as under torchrun. Each rank is a process that runs this module."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch.distributed as dist

import raytrain
from raytrain.engine.loop import Loop
from tests.support.runs import LSTM, curve
from tests.support.servers import free_port, kill_tree


def train_on(workers, *overrides, config=LSTM, setup=None, **options):
    """Returns each rank's status or error, or None for one that was killed. `setup(rank)` runs first, in the rank."""
    return _on_ranks(workers, partial(_train, setup, config, overrides, options))


def call_on(workers, function):
    """Returns what `function()` returns on each rank of a process group, which may be many runs' for one start."""
    results = _on_ranks(workers, partial(_in_process_group, function))
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _on_ranks(workers, function):
    variables = {**os.environ, "WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["LOCAL_WORLD_SIZE"] = str(workers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_bytes(pickle.dumps(function))
        command = [sys.executable, "-m", __name__, folder]
        processes = [subprocess.Popen(command, env={**variables, "RANK": str(rank)}) for rank in range(workers)]
        try:
            for process in processes:
                process.wait(timeout=300)
        finally:
            for process in processes:
                if process.poll() is None:
                    kill_tree(process.pid)
        results = [Path(folder, str(rank)) for rank in range(workers)]
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]


def finish_on(workers, *overrides, **options):
    results = train_on(workers, *overrides, **options)
    assert all(isinstance(result, raytrain.Status) for result in results), results
    assert results[0].state == "finished"
    return results[0]


class KillAfter:
    """A setup that sends every rank SIGKILL after a step, once what has been saved so far is on disk."""

    def __init__(self, step):
        self.step = step

    def __call__(self, rank):
        original = Loop.step

        def step(loop):
            if loop.progress.step == self.step:
                loop._saver.wait()
                if loop.recorder:
                    loop.recorder.flush()
                loop.group.barrier()
                die()
            original(loop)

        Loop.step = step


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def require_same_bits(*overrides, config=LSTM, kill_after=17, workers=2, then=()):
    """Unbroken on one worker, against killed on one and resumed on several. Returns the resumed run's status."""
    overrides = ("checkpoint.every_steps=4", *overrides)
    unbroken = raytrain.train(config, *overrides, "run.dir=unbroken")
    assert train_on(1, *overrides, config=config, setup=KillAfter(kill_after)) == [None]
    resumed = finish_on(workers, *overrides, *then, config=config)
    assert (resumed.attempts, resumed.step, resumed.weights_sha256) == (2, unbroken.step, unbroken.weights_sha256)
    for name in (name for name in unbroken.metrics if not name.startswith("speed/")):
        assert curve(name) == curve(name, "unbroken"), name
    return resumed


def _train(setup, config, overrides, options):
    if setup:
        setup(int(os.environ["RANK"]))
    return raytrain.train(config, *overrides, "cluster.launcher=torchrun", **options)


def _in_process_group(function):
    dist.init_process_group("gloo")
    try:
        result = function()
    except Exception:
        traceback.print_exc()
        raise
    dist.barrier()
    return result


def _run_rank(folder):
    function = pickle.loads(Path(folder, "request").read_bytes())
    try:
        result = function()
    except BaseException as error:
        result = error
    Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(result))
    os._exit(0)  # After a failure, the process group's threads could hold up an orderly end.


if __name__ == "__main__":
    _run_rank(sys.argv[1])
