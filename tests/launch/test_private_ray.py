"""The Ray instance that a command starts for itself: what it counts, where it listens, and what it leaves."""

import ipaddress
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import raytrain
from raytrain.launch import machine
from tests.support.gpus import pretending
from tests.support.runs import COMMAND, LSTM, cli, train
from tests.support.servers import is_alive, kill_tree, process_tree, wait_for

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.fixture(autouse=True)
def _job(workspace):
    """A batch of 8, in three slices."""
    Path("job.yaml").write_text(json.dumps({**LSTM, "cluster": {"workers": "auto"}}))


def test_a_gpu_that_only_ray_counts_leaves_the_run_on_the_cores():
    """As on Apple Silicon."""
    variables = {**pretending(ray_finds="1:M2"), "CUDA_VISIBLE_DEVICES": "-1"}
    result = cli("train", "job.yaml", "train.steps=2", variables=variables)
    assert result.returncode == 0, result.stderr
    assert f"Training on {min(3, machine.cores())} CPU worker" in result.stderr
    expected = ("Preparing", "Starting", "Using", "Training", "Testing", "epoch ")
    assert [line for line in result.stderr.splitlines() if not line.startswith(expected)] == []


def test_auto_takes_the_gpus_that_torch_has_and_changes_no_weight():
    result = cli("train", "job.yaml", variables=pretending(usable=2))
    assert "Using 2 workers, one for each GPU of this machine.\nStarting 2 workers with 1 GPU each" in result.stderr
    assert raytrain.status("run").weights_sha256 == train("run.dir=unbroken").weights_sha256


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.gpus_per_worker=0.6"], "the 2 GPUs of this machine can take 2. Lower cluster.workers, or set"),
        ([], "no room for 3 workers with 1 GPU each: this machine has 2 GPUs. "),
    ],
)
def test_workers_that_cannot_fit_are_refused_and_not_waited_for(overrides, message):
    result = cli("train", "job.yaml", "cluster.workers=3", *overrides, variables=pretending(usable=2))
    assert (result.returncode, Path("run").exists()) == (2, False)
    assert message in result.stderr


def test_it_listens_on_loopback_alone_and_goes_with_a_driver_that_is_killed():
    command = [*COMMAND, "train", "job.yaml", "cluster.workers=2", "train.steps=100000"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        try:
            next(line for line in driver.stderr if line.startswith("Training"))
            family = process_tree(driver.pid)
            sockets = [socket for process in family for socket in process.net_connections("tcp")]
            head = next(process for process in family if process.name() == "gcs_server").parent()
            folder = Path(head.cmdline()[-1])
            assert folder.is_dir()
        finally:
            driver.kill()
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses
    assert [each for each in addresses if not ipaddress.ip_address(each).is_loopback] == []
    wait_for(lambda: not any(map(is_alive, family)), "Ray's processes to end")
    assert not folder.exists()


def test_what_waiting_processes_import_leaves_torch_alone():
    """A worker learns its GPUs only afterwards. Ray passes over a module that fails to import."""
    script = "import sys, raytrain.launch.on_ray.preload; print('ray.train' in sys.modules, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


def run_script(text):
    Path("script.py").write_text(text)
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)


def test_a_script_prepares_on_one_instance_and_trains_on_the_next():
    script = """
import raytrain
status = raytrain.train("job.yaml", "train.steps=2", "cluster.workers=1", "data.workers=2", "data.part_mb=0.001")
print(status.state)
"""
    result = run_script(script)
    assert (result.stdout, "Preparing with 2 tasks" in result.stderr) == ("finished\n", True), result.stderr


def test_a_ray_that_cannot_start_is_explained():
    result = cli("train", "job.yaml", variables={"RAY_OVERRIDE_RESOURCES": "not JSON"})
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "Ray did not start on this machine: json.decoder.JSONDecodeError" in result.stderr


def test_a_script_trains_in_the_ray_that_it_started_and_keeps_it():
    script = """
import ray, raytrain
apple = {"num_gpus": 1, "resources": {"accelerator_type:M2-Pro": 1}}
ray.init("local", num_cpus=2, **apple, include_dashboard=False, log_to_driver=False, _temp_dir=FOLDER)
print(raytrain.train("job.yaml", "train.steps=2").workers, ray.is_initialized())
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        result = run_script(script.replace("FOLDER", repr(folder)))
    assert result.stdout == "2 True\n", result.stderr


def test_nvidia_gpus_that_torch_cannot_use_are_named(monkeypatch, capsys):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", too_old)
    monkeypatch.setattr("pynvml.nvmlInit", lambda: None)
    monkeypatch.setattr("pynvml.nvmlDeviceGetCount", lambda: 8)
    train("cluster.gpus_per_worker=null", "train.steps=1")
    said = capsys.readouterr().err
    assert "This machine has 8 GPUs that torch" in said
    assert "driver on your system is too old. Install a build" in said


def test_one_process_on_a_machine_of_many_gpus_says_what_would_use_them(monkeypatch, capsys):
    monkeypatch.setattr("raytrain.launch.in_process.usable_gpus", lambda: 8)
    train("cluster.gpus_per_worker=null", "train.steps=1")
    assert "7 of 8 GPUs stay idle. cluster.launcher=ray cluster.workers=auto would use more." in capsys.readouterr().err


def test_ctrl_c_saves_and_ends_the_command_while_rays_head_is_frozen():
    command = [*COMMAND, "train", "job.yaml", "cluster.workers=1", "train.steps=100000"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        try:
            next(line for line in driver.stderr if line.startswith("epoch"))
            family = process_tree(driver.pid)
            next(process for process in family if process.name() == "gcs_server").suspend()
            next(line for line in driver.stderr if " valid " in line)
            driver.send_signal(signal.SIGINT)
            driver.communicate()
        finally:
            if driver.poll() is None:
                kill_tree(driver.pid)
    status = raytrain.status("run")
    assert (driver.returncode, status.state, status.checkpoint_step) == (130, "stopped", status.step)
    wait_for(lambda: not any(map(is_alive, family)), "Ray's processes to end")
