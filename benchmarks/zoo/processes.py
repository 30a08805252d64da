"""Runs work in forked processes, which start with every library imported and hold nothing of an earlier run."""

import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait

import torch.distributed as dist

from raytrain.errors import RaytrainError

_TIME_LIMIT = 300


class Failure(Exception):
    """Says why a case has no result."""


def forked(work: Callable, ranks: int = 1) -> object:
    """Calls `work` on each rank of a gloo group. Returns rank 0's result, or None if SIGKILL ended it."""
    context = multiprocessing.get_context("fork")
    folder = tempfile.TemporaryDirectory()
    processes = {}
    try:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            with writer:
                processes[reader] = context.Process(target=_run, args=(work, rank, ranks, folder.name, writer))
                processes[reader].start()
        return _collect(processes)
    finally:
        for reader, process in processes.items():
            process.kill()
            process.join()
            reader.close()
        folder.cleanup()


def _run(work, rank, ranks, folder, writer):
    try:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=ranks, rank=rank)
        result = work()
    except (RaytrainError, Failure) as error:
        result = Failure(str(error))
    except Exception:
        result = Failure(traceback.format_exc())
    writer.send(result)


def _collect(processes):
    results = {}
    while pending := processes.keys() - results.keys():
        ready = wait(pending, _TIME_LIMIT)
        if not ready:
            raise Failure(f"No process has ended in {_TIME_LIMIT} s.")
        for reader in ready:
            results[reader] = _result(reader, processes[reader])
    return results[next(iter(processes))]


def _result(reader, process):
    try:
        result = reader.recv()
    except EOFError:
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise Failure(f"A process ended with the status {process.exitcode}.") from None
        return None
    if isinstance(result, Failure):
        raise result
    return result
