"""How a worker's error is classified and worded, and what the worker leaves behind."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import raytrain
from raytrain.engine.loop import Loop
from raytrain.launch.failures import WorkerFailure
from tests.support.ranks import die, finish_on, train_on
from tests.support.runs import train
from tests.support.toys import toy

# Every collection hands the GIL to a thread whose stack keeps changing.
WATCHER = """
import gc, random, sys, threading, time
from raytrain.launch.failures import current_line

def descend(depth):
    return depth and random.choice([descend, aside])(depth - 1)

def aside(depth, first=1, second=2):
    return sum(descend(level) for level in [depth])

def train():
    while True:
        descend(random.randrange(40))

sys.setswitchinterval(1e-5)
thread = threading.Thread(target=train, daemon=True)
thread.start()
gc.callbacks.append(lambda *_: threading.get_ident() == thread.ident or time.sleep(1e-4))
gc.set_threshold(1)
print(*{current_line(thread.ident).split()[0] for _ in range(1000) if not time.sleep(1e-4)})
gc.disable()
"""


def test_reading_a_running_threads_line_survives_garbage_collections():
    result = subprocess.run([sys.executable, "-c", WATCHER], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()


def message_of(error, text):
    with pytest.raises(raytrain.TrainingError) as caught:
        train(config=toy("Raising", error=error, text=text))
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "ffmpeg: Broken pipe",
        "label server: Connection reset",
        "my NCCL probe failed\non a second line",
        "gloo/transport: Connection closed by peer",
        "the label server is out of memory",
        "the decoder can't allocate memory",
    ],
)
def test_a_users_error_is_shown_as_theirs_whatever_it_says(text):
    message = message_of("RuntimeError", text)
    assert message.startswith("Worker 0 failed:\n")
    assert "in loss\n" in message
    assert message.endswith(f"RuntimeError: {text}")


@pytest.mark.parametrize(
    ("error", "text", "opening"),
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried 2 GiB. GPU 0 has 1 GiB free.\nSee NCCL.", "ran out of memory"),
        ("DistBackendError", "NCCL error\nLast error:\nCUDA driver version is insufficient", "failed in a collective"),
        ("DistNetworkError", "failed to recv, got 0 bytes\nat Utils.hpp", "lost contact with another worker"),
    ],
)
def test_torchs_errors_are_classified_by_type_and_keep_their_whole_text(error, text, opening):
    message = message_of(error, text)
    assert message.startswith(f"Worker 0 {opening}")
    assert message.endswith(text)


@pytest.mark.parametrize(("code", "kind"), [(2, "OutOfMemoryError"), (214, "AcceleratorError")])
def test_the_cuda_drivers_errors_are_classified_by_their_code(code, kind):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = code
    assert WorkerFailure.of(error, "Worker 0").kind == kind


def exhausted():
    raise RuntimeError("the feature store cannot allocate memory")


def test_a_users_error_while_the_model_is_built_is_not_taken_for_its_size():
    with pytest.raises(raytrain.InputError, match=r"(?s)in exhausted.*the feature store"):
        train({"model": {"kind": f"{__name__}:exhausted"}}, config=toy("Shrinking"))


class DieBefore:
    """A setup that kills rank 1 as it enters a method, in its fourth step."""

    def __init__(self, method):
        self.method = method

    def __call__(self, rank):
        original = getattr(Loop, self.method)
        if rank == 1:
            setattr(Loop, self.method, lambda loop: die() if loop.progress.step == 3 else original(loop))


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize(("method", "exact"), [("step", True), ("step", False), ("evaluate_and_save", True)])
def test_a_peer_that_really_dies_is_a_lost_peer_in_each_kind_of_collective(method, exact):
    error, killed = train_on(2, f"train.exact={exact}", setup=DieBefore(method))
    assert killed is None
    assert str(error).startswith("Worker 0 lost contact with another worker:\n")
    assert "by peer" in str(error)


def record_destruction(rank):
    destroy = dist.destroy_process_group

    def recorded():
        Path(f"destroyed-{rank}").touch()
        destroy()

    dist.destroy_process_group = recorded


def test_only_a_rank_that_has_not_failed_destroys_its_process_group():
    (error,) = train_on(1, config=toy("Faulty", rank=0), setup=record_destruction)
    assert "the task's own bug" in str(error)
    assert not Path("destroyed-0").exists()
    finish_on(1, "run.dir=unbroken", config=toy("Shrinking"), setup=record_destruction)
    assert Path("destroyed-0").exists()


def as_beside_nccl(rank):
    """Writes down the timeouts that torch has given the default group and the side group."""
    dist.get_backend = lambda: "nccl"
    new_group = dist.new_group

    def recorded(**options):
        groups = dist.group.WORLD, new_group(**options)
        timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
        Path(f"timeouts-{rank}").write_text(repr(timeouts))
        return groups[1]

    dist.new_group = recorded


def test_both_process_groups_outlast_the_outage_that_a_run_may_wait_for():
    finish_on(2, "cluster.outage_seconds=7200", config=toy("Shrinking"), setup=as_beside_nccl)
    assert Path("timeouts-1").read_text() == repr([timedelta(seconds=15_000)] * 2)
