import pytest
from huggingface_hub import constants

import raytrain
from raytrain.data.hub import model_file
from tests.support.images import IMAGES
from tests.support.pretrained import write_image_model
from tests.support.runs import train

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
    (absent := cached / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / "tokenizer.json").touch()
    assert model_file("someone/tiny", "tokenizer.json") is None


def test_offline_the_list_of_a_models_files_says_which_are_absent(cached):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    write_tree_cache(str(cached), COMMIT, {"tokenizer.json": TreeCacheEntry(size=1, blob_id="b" * 40)})
    assert model_file("someone/tiny", "chat_template.jinja") is None
    with pytest.raises(raytrain.InputError, match="hub does not give"):
        model_file("someone/tiny", "tokenizer.json")
