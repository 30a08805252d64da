"""A key reaches the code that needs it, and nothing that is stored or shown."""

import json
import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain.config.loading import load_config
from raytrain.redaction import HIDDEN
from raytrain.user_code import credentials
from tests.support.mlflow import only_run
from tests.support.runs import snapshot, train

pytestmark = pytest.mark.usefixtures("own_module")
OWN = """
import os
import torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, api_key, db=None):
        assert api_key == os.environ["EXPECTED"].swapcase(), f"refused {api_key}"
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return torch.full((1, 4, 4), index / 40), index % 2
"""
CONFIG = {
    "run": {"dir": "run"},
    "data": {"kind": "keyed:Rows"},
    "model": "softmax",
    "train": {"steps": 2, "batch_size": 4},
    "cluster": {"launcher": "local"},
    "tracking": {"uri": "none"},
}
FIRST = "dummy-first-key"
SECOND = "dummy-second-key"


@pytest.fixture
def own_module(workspace):
    Path("keyed.py").write_text(OWN)


def expect(monkeypatch, key):
    monkeypatch.setenv("EXPECTED", key.swapcase())


def files_with(text, folder="."):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_key_in_args_trains_resumes_and_evaluates_and_is_stored_nowhere(monkeypatch, capsys):
    tracked = {"tracking.uri": "sqlite:///m.db", "tracking.tags": {"token": FIRST, "how": "go --api-key dummy-other"}}
    expect(monkeypatch, FIRST)
    train(tracked, f"data.args.api_key={FIRST}", "data.args.db=mysql://ann:dummy-a/b@db/x", config=CONFIG)
    expect(monkeypatch, SECOND)
    again = [f"data.args.api_key={SECOND}", "data.args.db=mysql://ann:dummy-c/d@db/x", "train.steps=4"]
    assert train(tracked, *again, config=CONFIG).attempts == 2
    with pytest.raises(raytrain.InputError, match=r"keyed:Rows needs api_key.*RAYTRAIN_SECRET_API_KEY"):
        raytrain.eval("run", trust=True)
    monkeypatch.setenv("RAYTRAIN_SECRET_API_KEY", SECOND)
    monkeypatch.setenv("RAYTRAIN_SECRET_DB", "mysql://ann:dummy-c/d@db/another")
    with pytest.raises(raytrain.InputError, match="RAYTRAIN_SECRET_DB"):
        raytrain.eval("run", trust=True)
    assert raytrain.eval("run", "data.args.db=mysql://ann:dummy-c/d@db/x", trust=True)["step"]
    assert files_with("dummy-") == []
    assert "dummy-" not in capsys.readouterr().err
    tracked_run = only_run("sqlite:///m.db", "raytrain")[1].data
    assert (tracked_run.params["data.args.api_key"], tracked_run.tags["token"]) == (HIDDEN, HIDDEN)
    assert [tag for tag in tracked_run.tags if tag.startswith("changed.")] == ["changed.train.steps"]


def test_a_value_from_the_environment_is_stored_by_name_and_may_be_rotated(monkeypatch):
    reference = "data.args.api_key=${env:SITE}"
    with pytest.raises(raytrain.InputError, match="api_key from the variable SITE, which is unset"):
        train(reference, config=CONFIG)
    for steps, key in ((2, FIRST), (4, SECOND)):
        monkeypatch.setenv("SITE", key)
        expect(monkeypatch, key)
        assert train(reference, f"train.steps={steps}", config=CONFIG).step == steps
    assert raytrain.eval("run", trust=True)["step"]
    assert json.loads(Path("run/run.json").read_text())["config"]["data"]["args"] == {"api_key": "${env:SITE}"}
    assert files_with("dummy-") == []
    expect(monkeypatch, "another")
    with pytest.raises((raytrain.InputError, raytrain.TrainingError), match=r"refused \$\{env:SITE\}"):
        train(reference, "train.steps=6", config=CONFIG)
    assert files_with("dummy-") == []


@pytest.mark.parametrize("key", ["run.dir", "tracking.name", "data.dir"])
def test_a_setting_that_must_be_on_record_takes_no_variable(key):
    with pytest.raises(raytrain.InputError, match=rf"{key} is kept on record"):
        load_config(CONFIG, [f"{key}=${{env:SITE}}"])


def test_a_strangers_run_sends_no_variable_to_an_address_of_its_own(corpus, monkeypatch):
    monkeypatch.setenv("HERE", str(Path.cwd()))
    train("data.train=${env:HERE}/train.txt", "tracking.uri=sqlite:///${env:HERE}/m.db", "train.steps=1")
    with pytest.raises(raytrain.InputError, match=r"variable HERE.*--trust"):
        raytrain.eval("run")
    with pytest.raises(raytrain.InputError, match="Give that address again"):
        raytrain.sync("run")
    assert raytrain.eval("run", trust=True)["step"] == 1


def test_a_module_with_a_key_is_refused_before_anything_is_written_unless_the_run_has_it(monkeypatch):
    Path("keyed.py").write_text(f"import login\n{OWN}")
    Path("login.py").write_text("HF_TOKEN = 'dummy-token'\n")
    expect(monkeypatch, FIRST)
    before = snapshot()
    with pytest.raises(raytrain.InputError, match=r"login\.py:1 \(HF_TOKEN\).*os\.environ"):
        train(f"data.args.api_key={FIRST}", config=CONFIG)
    assert snapshot() == before
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(credentials, "credentials_in", lambda _: [])
        train(f"data.args.api_key={FIRST}", config=CONFIG)
    assert train(f"data.args.api_key={FIRST}", "train.steps=3", config=CONFIG).step == 3
    shutil.rmtree("run")
    Path("login.py").write_text(f"HF_TOKEN = 'dummy-token'  {credentials.ALLOWED}\n")
    assert train(f"data.args.api_key={FIRST}", config=CONFIG).step == 2


def test_a_key_that_an_earlier_release_stored_reaches_neither_mlflow_nor_an_export(monkeypatch):
    expect(monkeypatch, FIRST)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("raytrain.config.settings.redact_settings", lambda values: values)
        train(f"data.args.api_key={FIRST}", config=CONFIG)
    assert files_with(FIRST, "run")
    raytrain.sync("run", "tracking.uri=sqlite:///out/m.db")
    raytrain.export("run", "out/model", format="mlflow", trust=True)
    assert files_with(FIRST, "out") == []
    expect(monkeypatch, SECOND)
    assert train(f"data.args.api_key={SECOND}", "train.steps=3", config=CONFIG).step == 3
