"""LoRA: its mathematics beside PEFT's, what a run stores of it, and its exports."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import raytrain
from raytrain.config.models import LoraSettings
from raytrain.engine.checksum import checksum
from raytrain.models.lora import adapted_layers, add_adapters
from raytrain.runs.folder import RunFolder
from tests.support.finetuning import CHAT, TEXTS, chat_loss, write_files, write_model
from tests.support.images import IMAGES
from tests.support.pretrained import write_image_model
from tests.support.ranks import require_same_bits
from tests.support.runs import TRANSFORMER, curve, entries, refusal, stored, train


@pytest.fixture(autouse=True)
def _files(workspace, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_files()


def trained_names(run="run"):
    return {name.partition(".lora_")[0].rpartition(".")[2] for name in stored(run=run)}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapted_model_computes_what_pefts_does(family):
    import peft

    ours = write_model(family)
    config = peft.LoraConfig(r=3, lora_alpha=5, lora_dropout=0.2, target_modules="all-linear")
    theirs = peft.get_peft_model(write_model(family), config).base_model.model
    add_adapters(ours, LoraSettings(rank=3, alpha=5, dropout=0.2))
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        tokens = torch.arange(12).view(2, 6)
        model.train()(tokens, labels=tokens).loss.backward()
        results.append({name: parameter.grad for name, parameter in model.named_parameters()})
    torch.testing.assert_close(*results)


def test_the_settings_shape_the_adapters_and_choose_what_trains():
    write_model()
    lora = {"rank": 3, "alpha": 12, "dropout": 0.25, "include": ["q_proj", "layers.1.mlp"], "trainable": "norm"}
    train({"model.lora": lora}, "train.steps=1", config=CHAT)
    assert trained_names() == {"q_proj", "gate_proj", "up_proj", "down_proj", "weight"}
    layers = adapted_layers(raytrain.load_model("run"))
    assert len(layers) == 5
    layer = layers["model.layers.0.self_attn.q_proj"]
    assert (layer.r["default"], layer.scaling["default"], layer.lora_dropout["default"].p) == (3, 4, 0.25)


def test_the_base_keeps_its_type_is_stored_once_and_lets_the_run_move_without_the_model(anywhere):
    base = write_model(dtype=torch.bfloat16, hidden_size=64, vocab_size=2000)
    settings = ("optimizer.average=moving", "optimizer.schedule=constant")
    unbroken = train(*settings, "run.dir=unbroken", "train.steps=3", config=CHAT)
    train(*settings, "train.steps=2", config=CHAT)
    adapter = sum(tensor.numel() for tensor in stored().values())
    started = next(entry.text for entry in entries() if entry.kind == "started")
    assert f"{base.num_parameters() + adapter:,} parameters, of which {adapter:,} train" in started
    assert all(".lora_" in name for file in ("model", "average", "optimizer") for name in stored(f"{file}.safetensors"))
    (file,) = Path("run/frozen").glob("*.safetensors")
    assert file.stat().st_size < 1.02 * 2 * base.num_parameters()  # The tied embedding is there once.
    assert not list(Path("run/checkpoints").glob("*/schema.json"))
    model = raytrain.load_model("run")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.lm_head.weight, base.lm_head.weight, rtol=0, atol=0)

    shutil.rmtree("tiny")
    moved = RunFolder.open("run").location.of(anywhere)
    for path in filter(Path.is_file, Path("run").rglob("*")):
        (moved / path.relative_to("run").as_posix()).upload(path)
    status = train(*settings, "train.steps=3", f"run.dir={anywhere}", config=CHAT)
    assert status.weights_sha256 == unbroken.weights_sha256
    assert raytrain.verify(anywhere)["sound"]


def test_a_damaged_base_is_found_by_verify_and_stops_a_resume():
    write_model()
    train("train.steps=1", config=CHAT)
    (file,) = Path("run/frozen").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    report = raytrain.verify("run")
    assert not report["sound"]
    assert report["checkpoints"][0]["problem"] == f"frozen/{file.name} does not match its checksum."
    with pytest.raises(raytrain.InputError, match="frozen weights, is missing or damaged"):
        train("train.steps=2", "optimizer.schedule.steps=2", config=CHAT, allow_change=True)


def test_fp32_precision_computes_a_bf16_base_in_fp32():
    plain = write_model(dtype=torch.bfloat16)
    plain = type(plain).from_pretrained("tiny", dtype=torch.float32)
    status = train("train.precision=fp32", "train.steps=0", config=CHAT)
    assert status.metrics["valid/loss"] == pytest.approx(chat_loss(plain), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", torch.float32, 1e-5), ("gpt2", torch.float32, 1e-5), ("gemma3_text", torch.bfloat16, 0.02)],
)
def test_transformers_and_peft_alone_get_the_runs_validation_loss_from_its_exports(family, dtype, tolerance):
    import peft
    import transformers

    base = write_model(family, dtype=dtype)
    trainable = {"llama": "norm", "gpt2": "ln_f"}.get(family, [])
    loss = train({"model.lora.trainable": trainable}, "train.steps=12", config=CHAT).metrics["valid/loss"]
    assert loss < chat_loss(base) - 0.1
    for format in ("huggingface", "adapter", "safetensors"):
        raytrain.export("run", format, format=format, checkpoint="latest")
    merged = transformers.AutoModelForCausalLM.from_pretrained("huggingface")
    assert {parameter.dtype for parameter in merged.parameters()} == {dtype}
    assert chat_loss(merged, "huggingface") == pytest.approx(loss, abs=tolerance)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert chat_loss(adapted, "adapter") == pytest.approx(loss, abs=tolerance)
    base.load_state_dict(safetensors.torch.load_file("safetensors"))
    assert chat_loss(base) == pytest.approx(loss, abs=tolerance)
    assert json.loads(Path("huggingface/generation_config.json").read_text())["eos_token_id"] == [2, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_classifiers_adapter_brings_its_new_head(dtype):
    import peft
    import transformers

    write_model("bert", dtype=dtype)
    train("model.lora.rank=2", config=TEXTS)
    raytrain.export("run", "adapter", format="adapter")
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=4)
    inputs = transformers.AutoTokenizer.from_pretrained("adapter")(["the cat is here"], return_tensors="pt")
    expected = raytrain.load_model("run")(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.05)


@pytest.mark.usefixtures("images")
def test_a_network_without_linear_layers_beyond_its_head_is_refused():
    write_image_model()
    message = refusal({"model": {"kind": "huggingface", "name": "tiny-resnet", "lora": True}}, config=IMAGES)
    assert "model.lora finds no linear layer to adapt" in message


@pytest.mark.usefixtures("corpus")
def test_a_built_in_model_is_adapted_on_the_weights_of_another_run_and_merges_back():
    pretrained = train(TRANSFORMER, "run.dir=pretrained", "train.steps=5")
    settings = (TRANSFORMER, "model.lora.rank=2", "init.source=pretrained", "train.steps=8", "eval.at_start=true")
    tuned = require_same_bits(*settings, kill_after=5)
    assert curve("valid/loss")[0] == pytest.approx(pretrained.metrics["valid/loss"], abs=1e-6)
    assert trained_names() == {"attention_in", "attention_out", "mlp_in", "mlp_out"}
    merged = train(TRANSFORMER, "run.dir=merged", "init.source=run", "init.checkpoint=latest", "train.steps=0")
    assert merged.metrics["valid/loss"] == pytest.approx(tuned.metrics["valid/loss"], abs=1e-5)
    forked = train(*settings, "run.dir=fork", {"init": {"source": "unbroken", "fork": True}}, "train.steps=9")
    assert forked.weights_sha256 == train(*settings, "train.steps=9").weights_sha256


def test_an_adapter_is_not_exported_for_a_base_that_init_has_changed():
    write_model()
    train("model.lora=false", "run.dir=full", "train.steps=1", config=CHAT)
    train("init.source=full", "train.steps=1", config=CHAT)
    for run, message in (("run", "base of this adapter is no longer tiny"), ("full", "has no adapter")):
        with pytest.raises(raytrain.InputError, match=message):
            raytrain.export(run, "adapter", format="adapter")


def test_a_subclass_of_linear_is_adapted_only_if_it_computes_the_same():
    class Rewritten(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Masked(nn.Linear):
        def forward(self, x):
            return x @ self.weight.tril().T + self.bias

    model = nn.Sequential(Rewritten(6, 6), Masked(6, 6))
    add_adapters(model, LoraSettings(rank=2))
    assert list(adapted_layers(model)) == ["0"]


def test_torchs_own_transformer_uses_its_adapters_in_inference_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)
    add_adapters(model, LoraSettings(rank=2))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter)
    inputs = torch.randn(2, 5, 8)
    in_training = model(inputs)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(inputs), in_training)


OWN = """
import copy, peft, raytrain, torch, transformers

class Plain(raytrain.Task):
    def loss(self, rows):
        count = (rows["labels"][:, 1:] != -100).sum()
        return raytrain.Loss.mean(self.model(**rows).loss, count)

class Wrapping(Plain):
    def __init__(self, model):
        super().__init__(Wrapper(model))

class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)

class Thawing(Plain):
    def after_step(self, step):
        self.model.model.norm.requires_grad_()

class Taught(Plain):
    def __init__(self, model, follows=False):
        super().__init__(model)
        self.teacher = copy.deepcopy(model).eval()
        self.follows = follows

    def loss(self, rows):
        own, taught = (model(rows["input_ids"]).logits for model in (self.model, self.teacher))
        loss = super().loss(rows)
        return raytrain.Loss(loss.total + (own - taught.detach()).square().mean(), loss.count)

    def after_step(self, step):
        if self.follows and step > 2:
            self.teacher.model.norm.weight.data.lerp_(self.model.model.norm.weight, 0.5)

def by_hand():
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("tiny"), peft.LoraConfig(r=2))
"""


@pytest.fixture
def _own(workspace):
    write_model()
    Path("mine.py").write_text(OWN)


@pytest.mark.usefixtures("_own")
@pytest.mark.parametrize("follows", [False, True])
def test_a_teacher_is_stored_once_but_for_what_the_task_changes_in_it(follows):
    task = {"task": {"kind": "mine:Taught", "args": {"follows": follows}}}
    require_same_bits(task, "model.lora=false", config=CHAT, kill_after=5)
    files = RunFolder.open("run").checkpoints.load_latest(print).files
    held = safetensors.torch.load(files["task.safetensors"]) if "task.safetensors" in files else {}
    assert list(held) == ["task.teacher.model.norm.weight"] * follows
    assert len(list(Path("run/frozen").glob("*.safetensors"))) == 1


@pytest.mark.usefixtures("_own")
def test_a_task_may_wrap_the_adapted_model_and_resume_without_its_source():
    import transformers

    settings = ("task.kind=mine:Wrapping", "optimizer.schedule=constant")
    train(*settings, "train.steps=2", config=CHAT)
    shutil.rmtree("tiny")
    status = train(*settings, "train.steps=3", config=CHAT)
    raytrain.export("run", "tuned", format="huggingface", checkpoint="latest", trust=True)
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert chat_loss(model, "tuned") == pytest.approx(status.metrics["valid/loss"], abs=1e-5)


@pytest.mark.usefixtures("_own")
def test_a_model_that_was_wrapped_by_hand_exports_and_generates():
    import peft
    import transformers

    model = {"model": {"kind": "mine:by_hand", "lora": None}, "data.tokenizer": "tiny"}
    loss = train(model, "task.kind=mine:Plain", config=CHAT).metrics["valid/loss"]
    assert isinstance(raytrain.generate("run", "the cat", tokens=3, trust=True), str)
    for format, opener in (
        ("huggingface", transformers.AutoModelForCausalLM),
        ("adapter", peft.AutoPeftModelForCausalLM),
    ):
        raytrain.export("run", format, format=format, checkpoint="latest", trust=True)
        assert chat_loss(opener.from_pretrained(format), format) == pytest.approx(loss, abs=1e-5)


@pytest.mark.usefixtures("_own")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora.include=qproj", "model.lora.include has 'qproj'.* Did you mean q_proj"),
        ("model.lora.r=4", "Did you mean model.lora.rank"),
        ("task.kind=mine:Thawing", "model.norm.weight was thawed.*model.lora.trainable"),
    ],
)
def test_a_mistake_is_explained_before_step_1(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override, config=CHAT)
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("package", ["peft", "transformers"])
def test_a_missing_package_is_named_with_its_install_command(package, monkeypatch):
    write_model()
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install '{package}>=" in refusal(config=CHAT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [3, 1 << 21])
def test_a_checksum_notices_one_changed_number_and_two_that_change_places(dtype, size):
    values = torch.arange(size, dtype=dtype)
    changed = values.clone()
    changed[-1] *= 1 + torch.finfo(dtype).eps
    assert checksum(values).equal(checksum(values.clone()))
    assert not checksum(values).equal(checksum(changed))
    assert not checksum(values).equal(checksum(values.flip(0)))
