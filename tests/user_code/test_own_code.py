"""A run stores the user's modules and lifted classes, and opens and resumes from them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import raytrain
from raytrain import Loss, Task
from raytrain import eval as evaluate_run
from raytrain.config.importing import code_of
from raytrain.config.loading import load_config
from raytrain.launch.remote.job_bundle import modules
from raytrain.models.softmax import SoftmaxRegression
from raytrain.user_code import lifting
from tests.support.own import own
from tests.support.runs import LSTM, cli, snapshot, train

pytestmark = pytest.mark.usefixtures("corpus")
NET = """
from torch import nn
from parts.sizes import WIDTH

class Net(nn.Sequential):
    def __init__(self, vocabulary_size):
        super().__init__(nn.Embedding(vocabulary_size, WIDTH), nn.Linear(WIDTH, vocabulary_size))
"""
SCRIPT = """
import argparse, json, sys
import torch.nn
import raytrain
from parts import sizes

options = argparse.Namespace(scale=2)
hidden = torch.zeros(3)

def widened(width):
    return width * options.scale

class Base(torch.nn.Sequential):
    def twin(self):
        return Net

class Net(Base):
    def __init__(self, vocabulary_size):
        hidden = widened(sizes.WIDTH)
        super().__init__(torch.nn.Embedding(vocabulary_size, hidden), torch.nn.Linear(hidden, vocabulary_size))

print("the script ran")
raytrain.train(json.loads(sys.argv[1]), {"model": Net})
"""


@pytest.fixture
def lab(workspace):
    Path("lab/parts").mkdir(parents=True)
    Path("lab/net.py").write_text(NET)
    Path("lab/parts/sizes.py").write_text("WIDTH = 5\n")
    Path("lab/private.py").write_text("PASSWORD = 'unused'\n")
    Path("lab/job.yaml").write_text(json.dumps({**LSTM, "model": {"kind": "net:Net"}}))
    return "lab/job.yaml"


def test_the_run_keeps_the_modules_that_it_imports_and_opens_from_them_only_on_trust(lab):
    train("train.steps=2", config=lab)
    assert sorted(path.name for path in Path("run/code").rglob("*.py")) == ["net.py", "sizes.py"]
    shutil.rmtree("lab")
    with pytest.raises(raytrain.InputError, match=r"names the code net:Net.*trust=True"):
        raytrain.load_model("run")
    assert raytrain.load_model("run", trust=True)[0].embedding_dim == 5
    assert "net" not in sys.modules
    next(Path("run/code").rglob("net.py")).write_text("raise SystemExit")
    with pytest.raises(raytrain.InputError, match="has been edited"):
        raytrain.load_model("run", trust=True)


def test_a_resume_names_the_files_that_changed_but_not_their_line_ends(lab, capsys):
    train("train.steps=2", config=lab)
    Path("lab/net.py").write_bytes(NET.replace("\n", "\r\n").encode())
    train("train.steps=3", config=lab)
    assert "changed" not in capsys.readouterr().err
    Path("lab/parts/sizes.py").write_text("WIDTH = 2 + 3\n")
    train("train.steps=4", config=lab, allow_change=True)
    assert "parts/sizes.py changed since step 3" in capsys.readouterr().err


def test_one_process_opens_runs_with_different_versions_of_a_module(lab):
    train("train.steps=1", "run.dir=five", config=lab)
    Path("lab/parts/sizes.py").write_text("WIDTH = 6\n")
    train("train.steps=1", "run.dir=six", config=lab)
    assert [raytrain.load_model(run, trust=True)[0].embedding_dim for run in ("five", "six", "five")] == [5, 6, 5]


def test_a_script_passes_its_classes_and_is_never_run_again(lab):
    Path("lab/script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "lab/script.py", json.dumps(LSTM)], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "the script ran\n"), result.stderr
    shutil.rmtree("lab")
    model = raytrain.load_model("run", trust=True)
    assert (model[0].embedding_dim, model.twin()) == (10, type(model))


def test_a_notebook_passes_its_classes():
    from IPython.core.interactiveshell import InteractiveShell

    main = sys.modules["__main__"]
    shell = InteractiveShell(user_ns={"CONFIG": LSTM})
    cells = [
        "import raytrain\nfrom torch import nn\nWIDTH = 3",
        "class Plain(nn.Sequential):\n    pass",
        "class Net(Plain):\n    def __init__(self):\n        pass",
        "class Net(Plain):\n    def __init__(self, vocabulary_size):\n"
        "        super().__init__(nn.Embedding(vocabulary_size, WIDTH), nn.Linear(WIDTH, vocabulary_size))",
        "WIDTH = 7\nraytrain.train(CONFIG, {'model.kind': Net, 'train.steps': 2})",
    ]
    try:
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
    finally:
        sys.modules["__main__"] = main
    assert raytrain.load_model("run", trust=True)[0].embedding_dim == 7


def test_what_cannot_travel_is_named(monkeypatch):
    key = "a-long-secret"
    monkeypatch.setenv("MY_API_KEY", key)
    table = torch.randn(3)

    def with_tensor():
        return table

    def with_secret():
        return key

    for value, message in [
        (with_tensor, "uses the variable table, a Tensor"),
        (with_secret, "uses key, which holds a credential"),
        (lambda: None, "Write it with def"),
        (nn.Linear(1, 1), "is a Linear object. Pass the class"),
        ({"kind": nn.Linear, "args": {"device": torch.device("cpu")}}, "model.args holds a device"),
    ]:
        with pytest.raises(raytrain.InputError, match=message):
            load_config(LSTM, [{"model": value}])


def test_lifted_definitions_are_sent_with_a_job():
    def make():
        return nn.Linear(1, 1)

    config = load_config(LSTM, [{"model": make}])
    assert modules(config) == {path: text.encode() for path, text in code_of(config).sources.items()}
    assert b"def make" in modules(config)["raytrain_main.py"]


def script_task(scale=1):
    """A task that no worker can import, as one in a script."""

    class Scaled(Task):
        """It also names an import that is not public, and one under an alias."""

        other_imports = SoftmaxRegression, evaluate_run

        def loss(self, rows):
            points, labels, _ = rows
            return Loss(scale * (self.model(points) - labels).square().sum(), len(labels))

    return {"task": Scaled}


def test_stored_code_imports_public_names_from_raytrain_itself():
    lines = code_of(load_config(own(), [script_task()])).sources["raytrain_main.py"].splitlines()
    assert [line for line in lines if line.startswith("from raytrain")] == [
        "from raytrain import Loss",
        "from raytrain import Task",
        "from raytrain import evaluate as evaluate_run",
        "from raytrain.models.softmax import SoftmaxRegression",
    ]


def test_a_run_that_stored_the_defining_module_of_task_has_the_same_code(monkeypatch, capsys):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(lifting, "is_public", lambda module, name: False)
        finished = train(script_task(), "train.steps=2", config=own())
    (stored,) = Path("run/code").rglob("raytrain_main.py")
    assert "from raytrain.tasks.task import Task" in stored.read_text()
    assert raytrain.eval("run", trust=True)["step"] == 2
    assert train(script_task(), "train.steps=2", config=own()) == finished
    with pytest.raises(raytrain.InputError, match=r"raytrain_main\.py"):
        train(script_task(scale=2), "train.steps=2", config=own())
    capsys.readouterr()
    resumed = train(script_task(), "train.steps=4", config=own())
    assert "changed" not in capsys.readouterr().err
    assert resumed.weights_sha256 == train(script_task(), "train.steps=4", "run.dir=new", config=own()).weights_sha256


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import absent_thing", "No module named 'absent_thing' at .*net.py:1. Put the module"),
        ("\n1 / 0", "division by zero at .*net.py:2. Mend it"),
        ("def Net(:", r"net.py, line 1\). Mend it"),
        ("def Net():\n    return {}['key']", r"net:Net failed:\n  File .*net.py\", line 2, in Net"),
    ],
)
def test_a_fault_in_a_module_is_shown_at_its_line(lab, text, message):
    Path("lab/net.py").write_text(text)
    before = snapshot()
    with pytest.raises(raytrain.InputError, match=message):
        train(config=lab)
    assert snapshot() == before


def test_a_run_without_a_checkpoint_says_so():
    train("train.steps=1")
    shutil.rmtree("run/checkpoints")
    Path("run/latest.json").unlink()
    result = cli("export", "run", "--out", "model.safetensors")
    assert (result.returncode, result.stderr) == (2, "run has no checkpoint yet. Let it train until its first save.\n")


def test_the_copy_of_a_module_in_another_encoding_means_the_same(corpus):
    text = "#!/bin/python\n# coding: latin-1\nfrom tests.support.toys import Bigram\nWORD = 'é'\n"
    Path("nets.py").write_bytes(text.encode("latin-1"))
    train("model=nets:Bigram", "train.steps=1")
    names = {}
    exec(next(Path("run/code").rglob("nets.py")).read_bytes(), names)
    assert names["WORD"] == "é"
