"""Telling a file that a Hugging Face model lacks from one that cannot be fetched."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import raytrain
from raytrain.data.files.downloads import model_file
from tests.support.images import IMAGES
from tests.support.pretrained import write_image_model
from tests.support.proxy import Proxy
from tests.support.runs import cli, train
from tests.support.site import warm_python

COMMIT = "a" * 40
RESNET = {"model.kind": "huggingface", "model.name": "someone/tiny", "train.steps": 0}


@pytest.fixture
def cached(workspace, monkeypatch):
    """The cache's folder for a model, with the hub offline."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace / "hub"))
    folder = workspace / "hub" / "models--someone--tiny"
    write_image_model(folder / "snapshots" / COMMIT)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(COMMIT)
    return folder


@pytest.mark.usefixtures("images")
def test_offline_a_cached_model_trains_and_a_file_that_was_never_asked_for_is_an_error(cached):
    train(RESNET, config=IMAGES)
    assert raytrain.load_model("run").size == (16, 16)
    (cached / "snapshots" / COMMIT / "preprocessor_config.json").unlink()
    with pytest.raises(raytrain.InputError, match=r"hub does not give its preprocessor_config\.json"):
        train(RESNET, "run.dir=again", config=IMAGES)


def test_offline_a_file_is_absent_if_the_hub_has_said_so(cached):
    absent = cached / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "tokenizer.json").touch()
    assert model_file("someone/tiny", "tokenizer.json") is None


def test_offline_the_list_of_a_models_files_says_which_are_absent(cached):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    write_tree_cache(str(cached), COMMIT, {"tokenizer.json": TreeCacheEntry(size=1, blob_id="b" * 40)})
    assert model_file("someone/tiny", "chat_template.jinja") is None
    with pytest.raises(raytrain.InputError, match="hub does not give"):
        model_file("someone/tiny", "tokenizer.json")


class Mirror(http.server.BaseHTTPRequestHandler):
    """It lists a model's files, and answers every request for one with a bare 404."""

    def do_GET(self):
        listing = [{"type": "file", "path": "tokenizer.json", "size": 1, "oid": "b" * 40}]
        body = json.dumps(listing if "/tree/" in self.path else {"id": "someone/tiny", "sha": COMMIT}).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.send_error(404)


def test_a_mirrors_bare_404_means_absent_only_for_a_file_that_it_does_not_list(workspace):
    script = "from raytrain.data.files.downloads import model_file as f\n"
    script += "print(f('a/b', 'no.json')); f('a/b', 'tokenizer.json')"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(workspace)}
        result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "None\n"
    assert "hub does not give its tokenizer.json" in result.stderr


class Gate(http.server.BaseHTTPRequestHandler):
    """It answers as the hub does for a model whose terms have not been accepted."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_models_refusal_says_how_to_get_access(workspace):
    (workspace / "a.jsonl").write_text('{"prompt": "A", "completion": "B"}')
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(workspace)}
        variables |= {"HF_HUB_OFFLINE": "0", warm_python.VARIABLE: ""}  # The hub's client reads these on import.
        result = cli("prepare", "chat-lora", "model.name=some/gated", "data.train=a.jsonl", variables=variables)
        server.shutdown()
    assert result.returncode == 2
    assert "Ask for access at https://huggingface.co/some/gated, and then run `hf auth login`" in result.stderr


@pytest.mark.usefixtures("images")
def test_loading_bin_weights_does_not_ask_the_hub_to_convert_them(workspace):
    torch.save(write_image_model("published").state_dict(), "published/pytorch_model.bin")
    Path("published/model.safetensors").unlink()
    Path("job.yaml").write_text(json.dumps(IMAGES))
    paths = []

    def serve(request):
        """A conversion begins by listing the model's commits, and goes no further when that is refused."""
        file = Path("published", request.path.rpartition("/")[2])
        commit = ("X-Repo-Commit", COMMIT)
        paths.append(request.path)
        if request.path == "/api/models/someone/tiny":
            return 200, json.dumps({"id": "someone/tiny", "sha": COMMIT}).encode()
        if not file.is_file():
            return 404, b"", ("X-Error-Code", "EntryNotFound"), commit
        content = file.read_bytes()
        return 200, content, commit, ("ETag", hashlib.sha1(content).hexdigest()), ("Content-Length", len(content))

    with Proxy() as hub:
        hub.rule = serve
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(workspace), "HF_HUB_OFFLINE": "0", warm_python.VARIABLE: ""}
        result = cli("train", "job.yaml", *(f"{key}={value}" for key, value in RESNET.items()), variables=variables)
    assert result.returncode == 0, result.stderr
    assert "Loaded someone/tiny" in result.stderr
    assert [path for path in paths if "/commits/" in path] == []
