"""Training against storage that throttles, goes down or fills up."""

import errno
import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import raytrain
from raytrain.engine.loop import Loop
from raytrain.errors import StorageError
from raytrain.runs import recorder
from raytrain.runs.checkpoints import Pointer
from raytrain.storage import filesystems, retries
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from tests.support.proxy import HANG_UP, SLOW_DOWN
from tests.support.runs import COMMAND, LSTM, curve, train
from tests.support.servers import require, wait_for

pytestmark = pytest.mark.usefixtures("corpus")


def is_save(request, step):
    return request.command == "PUT" and f"/checkpoints/step-{step:08d}" in request.path


def test_a_save_outlasts_throttling(s3):
    refusals = [SLOW_DOWN] * 7
    s3.rule = lambda request: refusals.pop() if refusals and is_save(request, 10) else None
    status = train(f"run.dir={s3.run}", "checkpoint.keep_every_steps=10")
    assert (status.state, refusals) == ("finished", [])
    report = raytrain.verify(s3.run)
    assert report["sound"]
    assert 10 in [checkpoint["step"] for checkpoint in report["checkpoints"]]


def test_throttling_without_end_fails_clearly_and_the_old_pointer_holds(s3):
    s3.rule = lambda request: SLOW_DOWN if is_save(request, 20) else None
    with pytest.raises(raytrain.TrainingError, match=r"Cannot write .*step-00000020.*cluster.outage_seconds"):
        train(f"run.dir={s3.run}", "checkpoint.keep_every_steps=10", "cluster.outage_seconds=1")
    assert Pointer.read(Location(f"{s3.run}/latest.json")).step == 10
    assert raytrain.status(s3.run).state == "failed"
    s3.rule = lambda request: None
    assert train(f"run.dir={s3.run}").weights_sha256 == train().weights_sha256


def test_steps_go_on_through_an_outage_and_nothing_is_lost(s3, monkeypatch):
    """Storage is down from step 5 until step 20 has been trained, which takes three saves' worth of steps."""
    step = Loop.step

    def step_with_outage(loop):
        if loop.progress.step == 4:
            s3.rule = lambda request: HANG_UP
        if loop.progress.step == 9:
            wait_for(lambda: RETRY_POLICY.is_waiting, "the first retry")
        if loop.progress.step == 20:
            s3.rule = lambda request: None
        step(loop)

    unbroken = train()
    monkeypatch.setattr(Loop, "step", step_with_outage)
    assert train(f"run.dir={s3.run}", "checkpoint.every_steps=5").weights_sha256 == unbroken.weights_sha256
    assert curve("train/loss", s3.run) == curve("train/loss")


def test_a_lost_reply_does_not_lose_a_claim(s3):
    lost = []

    def lose_first_reply(request):
        if request.command == "PUT" and not lost:
            lost.append(request.forward())
            return HANG_UP
        return None

    s3.rule = lose_first_reply
    assert Location(f"{s3.run}/claim").create(b"mine")
    assert lost[0][0] == 200


def test_a_short_upload_is_never_committed(s3, minio):
    import s3fs

    direct = s3fs.S3FileSystem(endpoint_url=minio["AWS_ENDPOINT_URL"], skip_instance_cache=True)

    def shorten(request):
        if is_save(request, 20) and "model" in request.path:
            direct.pipe_file(request.path.lstrip("/"), request.body[:-1])
            return 200, b""
        return None

    s3.rule = shorten
    with pytest.raises(raytrain.TrainingError, match="was written with"):
        train(f"run.dir={s3.run}", "checkpoint.every_steps=10")
    assert raytrain.status(s3.run).checkpoint_step == 10


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_files_at_a_part_boundary_round_trip(bucket, extra):
    """s3fs turns to parts of 50 MiB at 100 MiB."""
    content = (bytes(range(251)) * 420_000)[: (100 << 20) + extra]
    target = Location(f"{bucket}/large")
    target.write(content)
    assert target.read() == content
    target.remove()


def test_a_wrong_key_is_not_waited_for(s3, monkeypatch):
    requests = []
    s3.rule = requests.append
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with RETRY_POLICY.retrying_for(600), pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY"):
        Location(f"{s3.run}/file").write(b"x")
    assert len(requests) == 1


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_sound(cold_start):
    Path("small").mkdir()
    Path("job.yaml").write_text(json.dumps({**LSTM, "checkpoint": {"keep_every_steps": 2}}))
    script = 'mount -t tmpfs -o size=400k none small || exit 99; "$@"; status=$?; cp -r small/run run; exit $status'
    command = ["unshare", "--mount", "sh", "-c", script, "-", *COMMAND, "train", "job.yaml", "run.dir=small/run"]
    require(shutil.which("unshare"), "unshare")
    result = subprocess.run(command, capture_output=True, text=True)
    require(Path("run").exists(), "The right to mount a small disk")
    assert result.returncode == 1
    assert "No space left on device. Free some space" in result.stderr
    assert "Traceback" not in result.stderr
    report = raytrain.verify("run")
    assert report["sound"]
    assert 0 < report["resume_step"] < 30
    assert train().weights_sha256 == train("run.dir=unbroken").weights_sha256


@pytest.mark.parametrize("to_s3", [True, False])
def test_a_run_copied_between_disk_and_s3_resumes_without_its_sources(bucket, to_s3):
    unbroken = train("run.dir=unbroken", "data.dir=own")
    source = Location.of("run" if to_s3 else f"{bucket}/run")
    target = Location.of(f"{bucket}/run" if to_s3 else "run")
    train(f"run.dir={source.url}", "train.steps=13")
    for file in source.files():
        (target / file.url.removeprefix(f"{source.url}/")).copy_from(file)
    source.remove()
    for path in Path().glob("*.txt"):
        path.unlink()
    status = train(f"run.dir={target.url}")
    assert (status.weights_sha256, status.attempts) == (unbroken.weights_sha256, 2)
    assert (target.parent / "prepared").names()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(filesystems, "IDLE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(retries, "_SLOW_TRIES_SECONDS", 0)


@pytest.mark.parametrize(
    ("silent_at", "action"),
    [
        ("before_continue", lambda place: place.write(b"small")),
        ("read_body", lambda place: place.write(bytes(30 << 20))),
        ("rule", lambda place: place.create(b"small")),
        ("rule", Location.read),
        ("rule", Location.names),
    ],
)
def test_a_request_that_is_never_answered_ends(s3, short_timeouts, silent_at, action):
    setattr(s3, silent_at, s3.never_answer)
    with pytest.raises(StorageError, match="Read timeout"):
        action(Location(f"{s3.run}/file"))


def test_an_upload_that_moves_may_outlast_the_limit_on_silence(s3, short_timeouts, monkeypatch):
    monkeypatch.setattr(filesystems, "IDLE_TIMEOUT_SECONDS", 2)
    sizes = []

    def slowly(request, size):
        sizes.append(size)
        chunks = []
        for _ in range(size >> 16):
            time.sleep(0.04)
            chunks.append(request.rfile.read(1 << 16))
        return b"".join(chunks)

    s3.read_body = slowly
    content = bytes(range(256)) * (20 << 10)
    target = Location(f"{s3.run}/file")
    target.write(content)
    assert sizes == [len(content)]
    assert target.read() == content


def test_a_run_whose_save_is_never_answered_fails_and_says_why(s3, short_timeouts):
    s3.before_continue = lambda request: s3.never_answer() if is_save(request, 20) else None
    with pytest.raises(raytrain.TrainingError, match=r"Cannot write .*step-00000020.*cluster.outage_seconds"):
        train(f"run.dir={s3.run}", "checkpoint.keep_every_steps=10", "cluster.outage_seconds=1")
    status = raytrain.status(s3.run)
    assert (status.state, status.checkpoint_step) == ("failed", 10)


def train_with_no_save_due(monkeypatch, at_step_3):
    step = Loop.step

    def step_with_fault(loop):
        if loop.progress.step == 3:
            at_step_3()
        step(loop)

    monkeypatch.setattr(Loop, "step", step_with_fault)
    monkeypatch.setattr(recorder, "_GRACE_SECONDS", 0.5)
    train("train.steps=10000000", "eval.every_steps=10000000", "log.every_steps=10000000")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_the_heartbeat_ends_a_run_that_can_no_longer_write(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, errno.errorcode[code])

    with pytest.raises(raytrain.TrainingError, match=f"Cannot write .*run/.*: {errno.errorcode[code]}"):
        train_with_no_save_due(monkeypatch, lambda: monkeypatch.setattr("os.fsync", refuse))


def test_a_run_whose_folder_has_gone_ends_and_says_so(monkeypatch):
    with pytest.raises(raytrain.TrainingError, match="run was deleted, moved or unmounted"):
        train_with_no_save_due(monkeypatch, lambda: Path("run").rename("elsewhere"))
