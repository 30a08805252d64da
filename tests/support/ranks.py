"""Trains on real gloo ranks, as under torchrun. They fork from a process that has imported torch, to start at once."""

import multiprocessing
import os
import signal
from multiprocessing.connection import wait

import raytrain
from raytrain.engine.loop import Loop
from tests.support.runs import LSTM, curve
from tests.support.servers import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "raytrain.engine.worker", "raytrain.launch.driver", __name__])


def train_on(workers, *overrides, config=LSTM, setup=None, **options):
    """Returns each rank's status or error, or None for one that was killed. `setup(rank)` runs first, in the rank."""
    variables = {**os.environ, "WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipes, processes = [], []
    for rank in range(workers):
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        arguments = (sender, os.getcwd(), {**variables, "RANK": str(rank)}, setup, config, overrides, options)
        processes.append(_CONTEXT.Process(target=_rank, args=arguments))
        processes[-1].start()
        sender.close()
        pipes.append(receiver)
    try:
        return [_receive(pipe) for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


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
                if loop.recorder:
                    loop.recorder.wait()
                    loop.recorder._flush()
                loop.group.barrier()
                die()
            original(loop)

        Loop.step = step


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _receive(pipe):
    assert wait([pipe], 300), "A rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None


def _rank(pipe, folder, variables, setup, config, overrides, options):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    if setup:
        setup(int(variables["RANK"]))
    try:
        pipe.send(raytrain.train(config, *overrides, "cluster.launcher=torchrun", **options))
    except BaseException as error:
        pipe.send(error)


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
