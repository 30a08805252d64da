"""An export in Hugging Face's format gives the same results as its run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import raytrain
from tests.support.images import IMAGES
from tests.support.pretrained import write_chat_model, write_image_model
from tests.support.runs import TRANSFORMER, snapshot, train

pytestmark = pytest.mark.usefixtures("corpus", "images")
CHAT = {"model.kind": "huggingface", "model.name": "tiny-chat", "train.steps": 1}
RESNET = {"model.kind": "huggingface", "model.name": "tiny-resnet", "train.steps": 0}


def text_behaviour(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return (
        tokenizer.special_tokens_map,
        tokenizer.apply_chat_template([{"role": "user", "content": "the owl"}])["input_ids"],
        tokenizer(["the", "the cat sat"], padding=True).input_ids,
        transformers.GenerationConfig.from_pretrained(folder).to_diff_dict(),
    )


def test_a_chat_models_configs_come_from_the_run_folder_alone():
    write_chat_model()
    expected = text_behaviour("tiny-chat")
    train(CHAT)
    shutil.rmtree("tiny-chat")
    raytrain.export("run", "tuned", format="huggingface")
    assert text_behaviour("tuned") == expected
    assert raytrain.load_language_model("run").end_tokens == set(expected[3]["eos_token_id"])


def test_configs_that_a_checkpoint_lacks_come_from_the_base_model(monkeypatch):
    write_chat_model()
    with monkeypatch.context() as patched:
        patched.setattr("raytrain.models.huggingface_config.text_configs", lambda *_: {})
        train(CHAT)
    raytrain.export("run", "tuned", format="huggingface")
    assert text_behaviour("tuned") == text_behaviour("tiny-chat")


def test_an_export_never_replaces_the_model_that_its_run_started_from():
    train(TRANSFORMER, "data.tokenizer=bpe", "train.steps=1", "run.dir=first")
    raytrain.export("first", "base", format="huggingface")
    train(CHAT, "model.name=base")
    before = snapshot()
    with pytest.raises(raytrain.InputError, match="is the model that this run started from"):
        raytrain.export("run", "base", format="huggingface", overwrite=True)
    assert snapshot() == before


@pytest.mark.parametrize(("document", "stops"), [("file", False), ("line", True)])
def test_transformers_stops_where_generate_does(document, stops):
    import transformers

    train(TRANSFORMER, {"data.document": document, "task.window": 12, "model.dropout": 0})
    raytrain.export("run", "out", format="huggingface")
    language_model = raytrain.load_language_model("run")
    prompt = torch.tensor([[language_model.tokenizer.end, *language_model.encode("the owl")]])
    ids = transformers.AutoModelForCausalLM.from_pretrained("out").generate(prompt, max_new_tokens=6)[0, 1:].tolist()
    assert (len(ids) < 8) == stops
    text = language_model.tokenizer.decode(ids[:-1] if stops else ids)
    assert text == raytrain.generate("run", "the owl", tokens=6, temperature=0)


def write_photos(height, width, mode):
    generator = np.random.default_rng(0)
    for name in ("a/0", "a/1", "b/0", "b/1"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(f"photos/{name}.png")
    return {"data.train": "photos", "data.valid_fraction": 0, "train.batch_size": 4}


@pytest.mark.parametrize(
    ("height", "width", "mode", "size"),
    [(32, 64, "RGB", 16), (64, 32, "RGB", 16), (16, 48, "RGB", None), (8, 8, "RGB", None), (8, 16, "L", None)],
)
def test_the_image_processor_gives_the_network_what_predict_does(height, width, mode, size):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    write_image_model()
    train(RESNET, write_photos(height, width, mode), {"data.size": size}, config=IMAGES)
    raytrain.export("run", "tuned", format="huggingface")
    seen = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Conv2d):
            seen.append(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        raytrain.predict("run", "photos/a/0.png")
    processed = AutoImageProcessor.from_pretrained("tuned")(Image.open("photos/a/0.png"), return_tensors="pt")
    # The edges differ a little when an image is enlarged before its crop rather than after.
    torch.testing.assert_close(processed.pixel_values[..., 1:-1], seen[0][..., 1:-1], atol=0.01, rtol=0)
    assert json.loads(Path("tuned/config.json").read_text())["id2label"] == {"0": "a", "1": "b"}


@pytest.mark.parametrize(
    ("setting", "message"), [("data.size=[8, 12]", "train with data.size=16"), ("data.channels=1", "turns images grey")]
)
def test_preprocessing_that_a_processor_cannot_do_is_refused(setting, message):
    write_image_model()
    train(RESNET, setting, config=IMAGES)
    with pytest.raises(raytrain.InputError, match=message):
        raytrain.export("run", "tuned", format="huggingface")
    assert not Path("tuned").exists()
