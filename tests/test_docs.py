"""The manual's commands run as written, on small stand-ins for their data and models, and for two steps."""

import json
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

import raytrain
from raytrain.api import training
from raytrain.cli import app
from raytrain.config.loading import load_config, shipped_configs
from raytrain.config.settings import Config
from raytrain.config.space import asks_for_sweep, load_sweep
from tests.support.docs import PAGES, anchors, blocks, calls, prose
from tests.support.finetuning import write_files, write_model
from tests.support.images import coloured
from tests.support.pretrained import write_image_model, write_language_model
from tests.support.runs import LSTM, ROOT

# The Python of other pages needs a cluster, or is cut from an example that test_examples.py runs.
WHOLE_PROGRAMS = ("configuring.md", "language-models.md")
# Runs that a page takes as given.
GIVEN = {
    "book": ["shakespeare-gpt-cpu", "data.train=book.txt"],
    "photos": ["cifar10-resnet20", "data.train=photos"],
    "job": ["job.yaml"],
    "text-classifier": ["text-classifier", "data.train=reviews.csv"],
}
SHORT = {"train.batch_size": 4, "train.micro_batch_size": 2, "eval.max_batches": 1}
SHORT |= {"cluster.launcher": "local", "cluster.gpus_per_worker": 0, "tracking.uri": "none"}


def shortened(source, overrides):
    config = load_config(source, overrides)
    is_text = config.data.kind == "tokens"
    changes = {
        **SHORT,
        "train.steps": 4 if config.init.fork else 2,
        **({"task.window": 8, "task.sample_tokens": 4} if is_text else {}),
    }
    if config.data.kind in ("chat", "preferences"):
        changes |= {"task.window": 64, "task.sample_tokens": 4}
    if config.data.train[0].startswith("https://"):
        changes["data.train"] = "book.txt" if is_text else "digits.npz"
    if config.model.kind == "huggingface":
        for_texts = "tiny-t5" if config.task.kind == "seq2seq" else "tiny-bert"
        names = {"tokens": "tiny-gpt", "images": "tiny-resnet", "texts": for_texts}
        changes["model.name"] = names.get(config.data.kind, "tiny-llama")
    return load_config(source, [*overrides, changes])


@pytest.fixture
def _readers_folder(corpus, monkeypatch, mlflow_server):
    monkeypatch.setattr(training, "load_config", shortened)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    for folder in ("examples", "cluster"):
        shutil.copytree(ROOT / folder, folder)
    Path("job.yaml").write_text(json.dumps(LSTM))
    Path("chapters").mkdir()
    book = "It was a dark and bright night.\n" + topics["for"] + topics["while"] + topics["try"]
    for name in ("book.txt", "sequel.txt", "chapters/1.txt"):
        Path(name).write_text(book)
    for name in ("sentences.txt", "questions.txt", "answers.txt"):
        Path(name).write_text("It was a night.\nIt was dark.\n")
    images, labels = coloured(30, 0)
    np.savez("digits.npz", images=images, labels=np.arange(30) % 10)
    for folder in ("photos", "more-photos", "holiday", "faces"):
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(folder, str(label), f"{number}.png"))
    Image.fromarray(images[0]).save("cat.jpg")
    write_language_model()
    write_image_model()
    write_files()
    for family in ("llama", "bert", "t5"):
        write_model(family, f"tiny-{family}")
    shutil.copy("pairs.jsonl", "preferences.jsonl")
    for name in ("reviews.csv", "new-reviews.csv", "similar.csv", "summaries.csv"):
        shutil.copy("texts.csv", name)


def run(arguments):
    for name in re.findall(r"(?:^| |source=)runs/([\w-]+)", " ".join(arguments)):
        if not Path("runs", name).exists():
            raytrain.train(*GIVEN.get(name, [name]), f"run.dir=runs/{name}")
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{arguments}: {result.stderr}"


def parse(arguments):
    command = typer.main.get_command(app).commands[arguments[0]]
    given = command.make_context(arguments[0], arguments[1:]).params
    if "config" not in given:
        return given
    overrides = given["overrides"] or ()
    is_sweep = arguments[0] == "sweep" or given.get("sweep") or asks_for_sweep(overrides)
    return (load_sweep if is_sweep else load_config)(given["config"], overrides)


def has_commands(page):
    return any(language == "sh" and re.search(r"^raytrain \w", text, re.M) for language, text in blocks(page))


@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.parametrize("page", list(filter(has_commands, PAGES)))
def test_the_commands_of_a_page_run_in_order(page, bucket, mlflow_server):
    stand_ins = {"s3://my-bucket": bucket, "http://mlflow:5000": mlflow_server, "checkpoint=4000": "checkpoint=2"}
    ran = 0
    for language, text in blocks(page):
        for old, new in stand_ins.items():
            text = text.replace(old, new)
        if language == "yaml" and (name := re.match(r"# (\S+\.yaml)", text)):
            Path(name[1]).write_text(text)
        if language == "python" and page in WHOLE_PROGRAMS:
            exec(text, {"raytrain": raytrain})
        if language != "sh":
            continue
        for arguments in calls(text):
            if arguments[0] in ("submit", "sweep"):  # tests/clusters submits jobs, and tests/sweeps runs sweeps.
                parse(arguments)
            else:
                run(arguments)
            ran += 1
    assert ran


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.callback.__name__)
def test_the_example_in_a_commands_help_is_valid(command):
    (arguments,) = calls(command.callback.__doc__.partition("Example: ")[2])
    assert arguments[0] == command.callback.__name__
    assert parse(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_each_config_loads_and_each_program_compiles(page):
    for language, text in blocks(page):
        if language == "python":
            assert compile(text, page, "exec")
        if language == "yaml":
            Path("part.yaml").write_text(text)
            needed = []
            if "  train:" not in text:
                needed.append("data.train=train.txt")
            if "\n  kind:" in text:
                needed.append("task.kind=own:Task")
            assert load_config("part.yaml", needed)


@pytest.mark.parametrize("path", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(path):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", prose(path)):
        file, _, anchor = target.partition("#")
        assert (found := path.parent / file if file else path).exists(), target
        assert not anchor or anchor in anchors(found), target


@pytest.mark.parametrize("path", PAGES.values(), ids=PAGES)
def test_the_settings_that_a_page_names_exist(path):
    known = re.findall(r"^(?:\||##) `([\w.]+)`", PAGES["config.md"].read_text(), re.MULTILINE)
    named = re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_.]+)[`=]", prose(path))
    keys = [re.sub(r"(\.phases|\.repeats)\..*", r"\1", key) for key in named]  # What follows is a phase's name.
    assert not [key for key in keys if key not in known and not key.endswith((".json", ".safetensors", ".yaml"))]


def test_the_results_account_for_every_shipped_config():
    assert set(shipped_configs()) <= set(re.findall(r"([\w-]+)`", PAGES["results.md"].read_text()))
