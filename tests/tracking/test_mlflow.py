import contextlib
import math
import os
import platform
import re
import shlex
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

import raytrain
from raytrain.engine.loop import Loop
from raytrain.tracking import mlflow_sync
from tests.support.mlflow import history, only_run
from tests.support.proxy import HANG_UP, Proxy
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import cli, curve, train
from tests.support.servers import BIN, free_port, wait_for
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.fixture
def tracked(mlflow_server, workspace):
    return {"tracking.uri": mlflow_server, "tracking.experiment": workspace.name}


def test_by_default_a_run_goes_to_sqlite_with_its_settings_commit_samples_and_checkpoints(workspace, capsys):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    status = train("tracking.uri=null", {"tracking.tags": {"who's (here)": "x'y"}})
    uri = shlex.split(capsys.readouterr().err.splitlines()[-1])[-1]
    assert uri == f"sqlite:///{workspace}/mlflow.db"
    client, run = only_run(uri, "raytrain")
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["model.hidden"], run.data.params["optimizer.lr"]) == ("12", "0.02")
    assert run.data.tags["mlflow.source.git.commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert run.data.tags["raytrain.checkpoints"] == f"{workspace}/run/checkpoints"
    assert run.data.tags["raytrain.weights_sha256"] == status.weights_sha256
    assert run.data.tags["who_s _here_"] == "x'y"
    own = {name: value for name, value in run.data.metrics.items() if not name.startswith(("system/", "cluster/"))}
    assert own == {**status.metrics, "train/epoch": 1.2}
    samples = [Path(artifact.path).name for artifact in client.list_artifacts(run.info.run_id, "samples")]
    assert samples == sorted(path.name for path in Path("run/samples").iterdir())
    assert len(samples) == 3
    assert run.info.artifact_uri.startswith(f"file://{workspace}/mlartifacts/")


def test_restarts_and_changed_settings_share_one_run_with_each_step_once(tracked):
    train_on(1, "checkpoint.every_steps=10", setup=KillAfter(14))
    train(tracked, "train.steps=20")
    train(tracked, "train.steps=40", "tracking.experiment=another")
    client, run = only_run(*tracked.values())
    assert history(client, run, "train/loss") == list(curve("train/loss").items())
    assert [step for step, _ in history(client, run, "speed/tokens_per_second")] == list(range(1, 41))
    assert (run.data.params["train.steps"], run.data.tags["changed.train.steps"]) == ("30", "40")
    assert client.get_experiment_by_name("another") is None


def test_an_outage_warns_once_and_the_same_command_delivers_later(tracked, capsys):
    assert train(f"tracking.uri=http://ann:hunter2@127.0.0.1:{free_port()}").state == "finished"
    errors = capsys.readouterr().err
    assert errors.count("Cannot log to MLflow") == 1
    assert "hunter2" not in errors
    assert all("hunter2" not in path.read_text() for path in Path("run").rglob("*.json*"))
    train(tracked)
    client, run = only_run(*tracked.values())
    assert (run.info.status, len(history(client, run, "train/loss"))) == ("FINISHED", 30)


def test_a_nan_metric_leaves_the_run_readable(tracked):
    train(tracked, "eval.every_steps=1", "train.steps=3", config=toy("Scripted", scores=[1, "inf", "nan"]))
    train(tracked, "eval.every_steps=1", "train.steps=3", config=toy("Scripted", scores=[1, "inf", "nan"]))
    (_, first), (_, second), (_, third) = history(*only_run(*tracked.values()), "valid/loss")
    assert first == 1
    assert second > 1e308
    assert math.isnan(third)


def test_a_failed_run_is_marked_failed_with_its_error(tracked):
    with pytest.raises(raytrain.TrainingError):
        train(tracked, config=toy("Faulty", rank=0))
    _, run = only_run(*tracked.values())
    assert run.info.status == "FAILED"
    assert "the task's own bug" in run.data.tags["raytrain.error"]


@pytest.fixture
def proxied(tracked):
    with Proxy(tracked["tracking.uri"]) as proxy:
        proxy.settings = {**tracked, "tracking.uri": proxy.url}
        yield proxy


def test_an_outage_in_the_middle_warns_once_and_the_metrics_arrive(tracked, proxied, monkeypatch, capsys):
    step = Loop.step
    refused = []

    def refuse(request):
        refused.append(request)
        return HANG_UP

    def step_with_outage(loop):
        if loop.progress.step == 5:
            wait_for(lambda: steps_on_server(tracked), "the first metrics")
            proxied.rule = refuse
        if loop.progress.step == 15:
            wait_for(lambda: refused, "a refusal")
            proxied.rule = lambda request: None
        step(loop)

    monkeypatch.setattr(Loop, "step", step_with_outage)
    monkeypatch.setattr(mlflow_sync, "_POLL_SECONDS", 0)
    monkeypatch.setattr(mlflow_sync, "_STARTUP_POLL_SECONDS", 0.1)
    train(proxied.settings)
    assert capsys.readouterr().err.count("Cannot log to MLflow") == 1
    assert steps_on_server(tracked) == list(range(1, 31))


def steps_on_server(tracked):
    with contextlib.suppress(AttributeError, ValueError):
        return [step for step, _ in history(*only_run(*tracked.values()), "train/loss")]
    return []


def test_a_connection_that_the_server_closes_as_a_request_leaves_is_no_outage(tracked, proxied, capsys):
    used = set()

    def close_on_reuse(connection):
        # MLflow never repeats a creation. Each comes straight after a search, so its connection is not idle.
        if connection in used and not connection.path.endswith("/create"):
            return HANG_UP
        used.add(connection)
        return None

    proxied.rule = close_on_reuse
    train(proxied.settings, "train.steps=3")
    assert "Cannot" not in capsys.readouterr().err
    assert steps_on_server(tracked) == [1, 2, 3]
    assert raytrain.sync("run")["metrics_sent"] == 0


def test_a_server_that_never_replies_holds_no_step_and_the_last_flush_has_a_limit(proxied, monkeypatch, capsys):
    released = threading.Event()

    def stall(request):
        released.wait()
        return HANG_UP

    proxied.rule = stall
    monkeypatch.setattr(mlflow_sync, "_CLOSE_TIMEOUT_SECONDS", 0.1)
    try:
        assert train(proxied.settings).state == "finished"
        assert "too slow to wait for" in capsys.readouterr().err
    finally:
        released.set()


def test_a_refused_host_name_is_explained_and_sync_delivers_everything_once(tracked, proxied, capsys):
    proxied.rule = lambda request: request.headers.replace_header("Host", "mlflow.research.svc:5000")
    train(proxied.settings)
    assert "--allowed-hosts" in capsys.readouterr().err
    refused = cli("sync", "run")
    assert refused.returncode == 1
    assert "--allowed-hosts" in refused.stderr
    proxied.rule = lambda request: None
    first = raytrain.sync("run")
    second = raytrain.sync("run")
    assert (first["samples_sent"], second["samples_sent"], second["metrics_sent"]) == (3, 0, 0)
    assert steps_on_server(tracked) == list(range(1, 31))
    assert only_run(*tracked.values())[1].info.status == "FINISHED"


def test_sync_shows_an_untracked_runs_restarts_resizes_and_machine_use(tracked):
    train_on(1, "checkpoint.every_steps=10", setup=KillAfter(14))
    raytrain.sync("run", tracked)
    assert only_run(*tracked.values())[1].info.status == "FAILED"
    finish_on(2)
    raytrain.sync("run", tracked)
    client, run = only_run(*tracked.values())
    assert history(client, run, "cluster/workers") == [(step, 1 if step <= 14 else 2) for step in range(1, 31)]
    assert run.data.tags["raytrain.attempt.0002"] == "Resuming at step 10 on 2 CPU workers"
    assert 0 < run.data.metrics[f"system/{platform.node()}/system_memory_usage_percentage"] < 100
    assert f"system/{platform.node()}/cpu_utilization_percentage" in run.data.metrics
    with pytest.raises(raytrain.InputError, match="only tracking settings"):
        raytrain.sync("run", "train.steps=1")


def at_step(monkeypatch, number, action):
    step = Loop.step

    def step_with_action(loop):
        if loop.progress.step == number:
            action()
        step(loop)

    monkeypatch.setattr(Loop, "step", step_with_action)
    monkeypatch.setattr(mlflow_sync, "_STARTUP_POLL_SECONDS", 0.1)
    monkeypatch.setattr(mlflow_sync, "_POLL_SECONDS", 0)


def test_a_deleted_experiment_is_named_and_both_ways_out_work(tracked, monkeypatch, capsys):
    def delete():
        wait_for(lambda: steps_on_server(tracked), "the first metrics")
        client, run = only_run(*tracked.values())
        client.delete_experiment(run.info.experiment_id)

    at_step(monkeypatch, 29, delete)
    train(tracked)
    name = tracked["tracking.experiment"]
    warnings = capsys.readouterr().err
    assert f"its experiment {name} is deleted" in warnings
    assert "RUNNING" not in warnings
    with pytest.raises(raytrain.RaytrainError, match="is deleted.*tracking.experiment") as caught:
        raytrain.sync("run")
    assert raytrain.sync("run", f"tracking.experiment={name}-2")["metrics_sent"]
    restore = shlex.split(str(caught.value).split("`")[1])
    subprocess.run([BIN / restore[0], *restore[1:]], env={**os.environ, "MLFLOW_TRACKING_URI": tracked["tracking.uri"]})
    raytrain.sync("run")
    assert steps_on_server(tracked) == list(range(1, 31))
    assert only_run(*tracked.values())[1].info.status == "FINISHED"


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
def test_a_wrong_certificate_is_named_and_the_right_one_can_be_trusted(tracked, monkeypatch, capsys, address):
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run([*request, "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{address}"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    with Proxy(tracked["tracking.uri"], tls) as proxy:
        train({**tracked, "tracking.uri": proxy.url}, "train.steps=1")
        assert re.search("certificate.*self.signed.*MLFLOW_TRACKING_SERVER_CERT_PATH", capsys.readouterr().err)
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", "cert.pem")
        if address == "127.0.0.1":
            assert raytrain.sync("run")["metrics_sent"]
        else:
            with pytest.raises(raytrain.RaytrainError, match="certificate.*mismatch"):
                raytrain.sync("run")


def test_https_to_a_plain_server_is_named(tracked, capsys):
    train({**tracked, "tracking.uri": tracked["tracking.uri"].replace("http:", "https:")}, "train.steps=1")
    assert "with http://" in capsys.readouterr().err


def is_batch(request):
    return request.path.endswith("/log-batch")


def fail_from_the_last_step(tracked, proxied, monkeypatch, rule):
    def fail():
        wait_for(lambda: steps_on_server(tracked), "the first metrics")
        monkeypatch.setattr(mlflow_sync, "_POLL_SECONDS", 600)
        proxied.rule = rule

    at_step(monkeypatch, 29, fail)
    monkeypatch.setattr(mlflow_sync, "_LAST_TRIES_SECONDS", 2)


@pytest.mark.parametrize("fault", ["refused", "unanswered"])
def test_a_run_ends_in_mlflow_although_its_last_metrics_do_not_arrive(tracked, proxied, monkeypatch, fault):
    answer = proxied.never_answer if fault == "unanswered" else lambda: (500, b"")
    fail_from_the_last_step(tracked, proxied, monkeypatch, lambda request: answer() if is_batch(request) else None)
    monkeypatch.setattr(mlflow_sync, "_CLOSE_TIMEOUT_SECONDS", 1 if fault == "unanswered" else 60)
    train(proxied.settings)
    assert 30 not in steps_on_server(tracked)
    assert only_run(*tracked.values())[1].info.status == "FINISHED"


def test_the_last_delivery_outlasts_a_short_fault(tracked, proxied, monkeypatch):
    faults = [HANG_UP] * 4

    def fail_after_the_end(request):
        return faults.pop() if faults and Path("run/attempts/0001/outcome.json").exists() else None

    fail_from_the_last_step(tracked, proxied, monkeypatch, fail_after_the_end)
    monkeypatch.setattr(mlflow_sync, "_LAST_TRIES_SECONDS", 30)
    train(proxied.settings)
    assert (faults, steps_on_server(tracked)) == ([], list(range(1, 31)))
    assert only_run(*tracked.values())[1].info.status == "FINISHED"


def test_a_run_that_stays_running_is_reported_and_even_a_sync_that_fails_ends_it(tracked, proxied, monkeypatch, capsys):
    fail_from_the_last_step(tracked, proxied, monkeypatch, lambda request: HANG_UP)
    train(proxied.settings)
    assert "as RUNNING. Run `raytrain sync run`" in capsys.readouterr().err
    proxied.rule = lambda request: (500, b"") if is_batch(request) else None
    with pytest.raises(raytrain.RaytrainError, match="Cannot log to MLflow"):
        raytrain.sync("run")
    assert only_run(*tracked.values())[1].info.status == "FINISHED"
