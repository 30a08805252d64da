"""A rollback beside the features that keep state of their own."""

import pytest

from raytrain.engine.checkpoint.rollback import Watch
from tests.support.finetuning import CHAT, DPO, write_model
from tests.support.runs import LSTM, train

CONSTANT = {"optimizer.schedule": {"kind": "constant"}, "eval.every_steps": 100}


@pytest.mark.usefixtures("corpus", "sequences")
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        pytest.param(CHAT, {}, id="lora"),
        pytest.param(DPO, {}, id="dpo"),
        pytest.param(LSTM, {"tracking.tensorboard": True, "train.profile": 2}, id="tensorboard"),
        pytest.param(LSTM, {"train.activation_checkpointing": True, "train.precision": "bf16"}, id="recomputed"),
    ],
)
def test_it_takes_the_anchors_weights_and_trains_on(config, settings, monkeypatch):
    write_model()
    at_anchor = train(CONSTANT, settings, "train.steps=16", "run.dir=short", config=config)
    after_step = Watch.after_step

    def diverge_at_step_32(watch):
        if watch._progress.step == 32:
            watch._progress.health.cause = "the test says so"
        after_step(watch)

    monkeypatch.setattr(Watch, "after_step", diverge_at_step_32)
    status = train(CONSTANT, settings, "train.steps=32", "train.rollbacks=1", config=config)
    assert (status.last_rollback.to_step, status.weights_sha256) == (16, at_anchor.weights_sha256)
    resumed = train(CONSTANT, settings, "train.steps=36", "train.rollbacks=1", config=config)
    unbroken = train(CONSTANT, settings, "train.steps=36", "train.rollbacks=1", "run.dir=unbroken", config=config)
    assert resumed.weights_sha256 == unbroken.weights_sha256 != at_anchor.weights_sha256
