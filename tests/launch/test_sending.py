"""What goes with a job, and what is refused before it is sent."""

import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

import raytrain
from raytrain.config.loading import load_config, shipped_configs
from raytrain.launch.outputs import as_workers_see, with_persistent_output
from raytrain.launch.remote.job_bundle import CONFIG_FILE, settings_text
from raytrain.launch.remote.submission import _send
from raytrain.launch.remote.upload import staged
from tests.support.finetuning import files_for
from tests.support.runs import LSTM, snapshot, train
from tests.support.servers import free_port

pytestmark = pytest.mark.usefixtures("corpus")
REMOTE = "run.dir=s3://bucket/run"
CORPUS = {CONFIG_FILE, "train.txt", "valid.txt", "test.txt"}
OWN_DATA = {"data": {"kind": "own:Rows"}}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sent(*overrides, config=LSTM, folder=None, note=print):
    with staged(load_config(config, [REMOTE, *overrides]), folder and Path(folder), ["*.bak"], note) as (upload, _):
        return {str(path.relative_to(upload)) for path in upload.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", shipped_configs())
def test_a_config_arrives_as_it_left(name):
    config = load_config(
        name,
        [REMOTE, files_for(name), {"tracking.tags": {"no": "1e3", "it's": "$(x) `y`\n\u2028é\r\n", "a": "b: c #"}}],
    )
    Path(CONFIG_FILE).write_text(settings_text(config))
    assert load_config(CONFIG_FILE).values() == config.values()


def test_runs_secrets_and_ignored_files_stay_out_and_what_the_config_names_goes_in():
    train("run.dir=results/old", "train.steps=1")
    write(
        {
            ".gitignore": "*.txt\nscratch/\n",
            ".env": "KEY=1",
            "scratch/a": "",
            "big.pt": "",
            "x.bak": "",
            "notes.txt": "",
        }
    )
    write({"code/.gitignore": "!words.txt\nlocal.py", "code/words.txt": "", "code/local.py": "", "code/own.py": ""})
    assert sent(folder=".") == {*CORPUS, "code/words.txt", "code/own.py"}
    assert sent() == CORPUS


def test_a_job_gets_the_files_that_its_arguments_name_and_the_modules_that_are_imported():
    write({"own.py": "import parts", "parts.py": "", "other.py": "", "notes.md": "", "words.list": ""})
    write({"photos/a/1.png": "", "photos/.env": "", "held/1.npy": "", "held/2.txt": "", ".gitignore": "photos/"})
    named = ["data.train=photos", "data.valid={pattern: held/*.npy}", "data.args={words: [words.list], any: '*'}"]
    expected = {CONFIG_FILE, "own.py", "parts.py", "words.list", "photos/a/1.png", "held/1.npy"}
    assert sent(*named, config=OWN_DATA) == expected
    with pytest.raises(raytrain.InputError, match=r"data\.args\.root is \., the whole folder.*--working-dir"):
        sent("data.args.root=.", config=OWN_DATA)


@pytest.mark.parametrize("model", [{"kind": "huggingface", "name": "base"}, {"kind": "timm", "name": "local-dir:base"}])
def test_a_pretrained_models_folder_goes_with_a_job_and_is_refused_for_pods(model):
    write({"base/config.json": "{}"})
    config = {"data": {"kind": "images", "train": "s3://bucket/photos"}, "model": model, "task": "classifier"}
    assert sent(config=config) == {CONFIG_FILE, "base/config.json"}
    with pytest.raises(raytrain.InputError, match=r"model\.name is base, which no pod has"):
        raytrain.k8s(config, REMOTE)


def test_a_working_folder_goes_without_its_files_of_keys_unless_one_is_asked_for():
    keys = {
        "s3.env": "",
        "deploy/Cluster.PEM": "",
        "site.json": '{\n "client_secret": "dummy-secret"\n}',
        "old.yaml": "args:\n  api_key: dummy-secret\n",
        "run.sh": "export HF_TOKEN=dummy-secret\n",
        "login.py": "PASSWORD = 'dummy-secret'",
    }
    plain = {"vocabulary.json": '{\n "password": 812,\n "eos_token": "<|endoftext|>"\n}', "notes.md": "The key: speed."}
    write(keys | plain)
    notes = []
    assert sent(folder=".", note=notes.append) == {*CORPUS, *plain}
    assert all(name in notes[0] for name in keys)
    write({".rayignore": "!site.json"})
    assert sent(folder=".") == {*CORPUS, *plain, "site.json"}


@pytest.mark.parametrize(
    ("config", "override"),
    [(OWN_DATA, "data.args.login=texts/s3.env"), (OWN_DATA, "data.train=texts"), (LSTM, "data.train=texts")],
)
def test_a_file_of_keys_that_the_settings_reach_is_sent_only_when_asked_for(config, override):
    write({"texts/a.txt": "a", "texts/s3.env": "AWS_SECRET_ACCESS_KEY=dummy-secret"})
    with pytest.raises(raytrain.InputError, match=r"would send texts/s3\.env.*!texts/s3\.env to \.rayignore"):
        sent(override, config=config)
    write({".rayignore": "!texts/s3.env"})
    assert "texts/s3.env" in sent(override, config=config)


def test_a_job_carries_the_names_of_variables_and_never_a_key(monkeypatch):
    monkeypatch.setenv("SITE_KEY", "dummy-value-of-a-key")
    references = ["data.train=${env:DATA_URL}", "model.kind=own:Net", "model.args.api_key=${env:SITE_KEY}"]
    assert sent(*references) == {CONFIG_FILE}
    manifest = raytrain.k8s(LSTM, REMOTE, "cluster.launcher=ray", *references)
    assert "${env:SITE_KEY}" in manifest
    assert "dummy-value" not in manifest
    with pytest.raises(raytrain.InputError, match=r"model\.args\.api_key holds .* Write \$\{env:API_KEY\}"):
        sent(*references, "model.args.api_key=dummy")
    write({"own.py": "import login", "login.py": "\nHF_TOKEN = 'dummy-secret'"})
    for send in (sent, lambda *overrides: raytrain.k8s(LSTM, REMOTE, "cluster.launcher=ray", *overrides)):
        with pytest.raises(raytrain.InputError, match=r"login\.py:2 \(HF_TOKEN\).*into the job"):
            send(*references)


def test_a_config_outside_the_working_folder_brings_its_modules():
    config = {"extends": "demo", "model": {"kind": "nets.deep:Net"}}
    write(
        {
            "away/job.yaml": json.dumps(config),
            "away/nets/deep.py": "import parts",
            "away/parts.py": "",
            "here/readme": "",
        }
    )
    assert sent(config="away/job.yaml", folder="here") == {CONFIG_FILE, "nets/deep.py", "parts.py", "readme"}


def test_an_upload_that_is_too_large_names_what_makes_it_so():
    write({"videos/raw.bin": ""})
    os.truncate("videos/raw.bin", 600 << 20)
    with pytest.raises(raytrain.InputError, match=r"videos \(600 MiB\).*\.rayignore"):
        sent(folder=".")


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {}, "run.dir is run, which would be in the job's temporary folder"),
        ([REMOTE, "data.dir=shards"], {}, "data.dir is shards"),
        ([REMOTE, "tracking.uri=sqlite:///m.db"], {}, "Name an MLflow server"),
        ([REMOTE, "tracking.uri=http://ann:hunter2@host"], {}, "tracking.uri holds a password"),
        ([REMOTE, "data.train=absent.txt"], {}, "finds no file"),
        ([REMOTE, "data.train=../up.txt"], {}, "outside the working folder"),
        ([REMOTE], {"retries": -1}, "-1 is not valid for --retries"),
        ([REMOTE], {"retries": "1; x"}, "--retries"),
        ([REMOTE], {"working_dir": "absent"}, "--working-dir"),
        ([REMOTE], {"runtime_env": {"working_dir": "."}}, "pass --working-dir"),
        ([REMOTE], {"runtime_env": "absent.yaml"}, "Cannot read absent.yaml"),
        ([REMOTE], {"address": "ray://127.0.0.1:10001"}, "dashboard's URL"),
        ([REMOTE], {"address": None}, "Name the cluster"),
        ([REMOTE], {}, "No Ray dashboard answers"),
    ],
)
def test_a_job_that_cannot_work_is_refused(monkeypatch, overrides, options, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token-for-the-test")
    before = snapshot()
    with pytest.raises(raytrain.InputError, match=message) as refusal:
        raytrain.submit(LSTM, *overrides, **{"address": f"http://127.0.0.1:{free_port()}", **options})
    assert "hunter2" not in str(refusal.value)
    assert snapshot() == before


def test_nothing_is_written_into_rays_copy_of_the_working_folder(workspace, monkeypatch):
    copy = workspace / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    outside = f"run.dir={workspace}/runs/a"
    for overrides in ([], [outside, "data.dir=here"], [outside, "tracking.uri=sqlite:///m.db"]):
        with pytest.raises(raytrain.InputError, match="temporary folder"):
            raytrain.train("demo", *overrides)
    with pytest.raises(raytrain.InputError, match="temporary folder"):
        raytrain.prepare("demo")
    notes = []
    config = with_persistent_output(load_config("demo", [outside]), notes.append)
    assert (config.data.dir, config.tracking.uri) == (f"{workspace}/runs/prepared", "none")
    assert "raytrain sync" in notes[0]
    assert [as_workers_see(folder, str(copy)) for folder in (f"{copy}/configs", "/opt")] == ["configs", "/opt"]
    assert not list(copy.iterdir())


def test_only_a_retry_waits_for_a_head_that_takes_no_jobs_yet():
    client = Mock()
    client.submit_job.side_effect = [RuntimeError("No available agent"), RuntimeError("No available agent"), "job-1"]
    with pytest.raises(RuntimeError):
        _send(client, patience=0)
    assert _send(client, patience=60) == "job-1"
