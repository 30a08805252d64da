"""Replayed steps, with tapes for CUDA graphs, and steps that never wait for their device."""

import pytest

import raytrain
from raytrain.engine.loop import Loop
from raytrain.engine.step import replay
from tests.support.finetuning import CHAT, write_model
from tests.support.images import IMAGES
from tests.support.oddities import Plain, config_of
from tests.support.ranks import finish_on
from tests.support.replays import CASES, Reading, Replays, notes
from tests.support.runs import LLAMA, LSTM, refusal, train
from tests.support.tapes import Tape, Tapes, reads_forbidden, use_tapes

pytestmark = pytest.mark.usefixtures("corpus", "images")


class TestOnTapes(Replays):
    device = {}

    @staticmethod
    def install(set_attribute=setattr):
        use_tapes(set_attribute=set_attribute)
        return Tape

    def test_auto_leaves_the_memory_to_a_model_that_needs_it(self, monkeypatch):
        monkeypatch.setattr(Tapes, "spare", (3 << 30, 2 << 30))
        self.compare(LSTM, graphs="auto")
        assert not self.replays
        assert notes() == ["Steps are not replayed as CUDA graphs, since the GPU has too little memory to spare."]

    def test_a_built_in_task_replays_a_model_that_says_that_it_is_capturable(self):
        settings = [{"model": "tests.support.replays:Declared"}, "train.steps=12"]
        self.compare(IMAGES, *settings)
        assert self.replays


@pytest.fixture
def watched_steps(monkeypatch):
    """The first step may set things up."""
    step = Loop.step

    def watched(loop):
        if not 0 < loop.progress.step < 4 or loop.recorder is None:
            return step(loop)
        with reads_forbidden():
            return step(loop)

    monkeypatch.setattr(Loop, "step", watched)


@pytest.mark.usefixtures("sequences", "watched_steps")
@pytest.mark.parametrize(("config", "settings"), CASES)
def test_no_step_reads_a_value_of_the_device(config, settings):
    assert train(settings, "train.steps=5", "log.every_steps=5", config=config).state == "finished"


@pytest.mark.usefixtures("sequences", "watched_steps")
def test_nor_does_a_step_on_packed_chats():
    write_model()
    assert train("train.steps=5", "log.every_steps=5", config=CHAT).state == "finished"


@pytest.mark.usefixtures("watched_steps")
def test_the_watch_sees_a_read():
    with pytest.raises(raytrain.TrainingError, match="_local_scalar_dense"):
        train("log.every_steps=5", config=config_of(Plain, Reading))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "this run has no GPU"),
        ({**LLAMA, "train.shard_model": True}, "train.shard_model"),
        ({**LLAMA, "train.activation_checkpointing": True}, "train.activation_checkpointing"),
        ({"train.compile": "reduce-overhead"}, "train.compile=reduce-overhead"),
        ({"optimizer": {"kind": "torch.optim:Adagrad"}}, "an optimizer of your own"),
    ],
)
def test_what_rules_graphs_out_is_refused_by_name_before_anything_is_written(settings, reason):
    raytrain.prepare(LSTM, quiet=True)
    assert f"train.cuda_graphs is true, but {reason}" in refusal(settings, "train.cuda_graphs=true")


def test_a_users_model_must_say_that_it_is_capturable():
    raytrain.prepare(IMAGES, quiet=True)
    message = refusal({"model": "tests.support.replays:Flat"}, "train.cuda_graphs=true", config=IMAGES)
    assert "your model does not set capturable = True" in message


def test_a_cpu_run_says_nothing_of_graphs():
    train("train.steps=3")
    assert not notes()


def with_large_gradients(rank):
    use_tapes()
    replay._MAX_EXCHANGED_BYTES = 100


def test_auto_keeps_the_overlap_of_a_large_exchange():
    finish_on(2, "train.steps=3", setup=with_large_gradients)
    assert "better sent during the backward pass" in notes()[0]
