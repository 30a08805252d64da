"""`train.callbacks`."""

import pytest

import raytrain
from tests.support.callbacks import Noting, callback, calls
from tests.support.ranks import require_same_bits
from tests.support.runs import curve, refusal, train

pytestmark = pytest.mark.usefixtures("corpus")
EVERY = {"train.steps": 12, "log.every_steps": 4, "eval.every_steps": 6, "checkpoint.every_steps": 5}


def test_a_callback_hears_of_every_record_evaluation_and_save_and_changes_no_bit():
    status = train(EVERY, {"train.callbacks": [Noting]})
    assert [(call["hook"], call["step"], call.get("split")) for call in calls()] == [
        ("metrics", 4, None),
        ("save", 5, None),
        ("evaluation", 6, "valid"),
        ("save", 6, None),
        ("metrics", 8, None),
        ("save", 10, None),
        ("metrics", 12, None),
        ("evaluation", 12, "valid"),
        ("save", 12, None),
        ("evaluation", 12, "test"),
    ]
    assert all(call["is_stored"] for call in calls() if call["hook"] == "save")
    for hook, name in (("metrics", "train/loss"), ("evaluation", "valid/loss")):
        heard = [call for call in calls() if call["hook"] == hook and name in call["metrics"]]
        assert {call["step"]: call["metrics"][name] for call in heard} == curve(name)
    assert status.weights_sha256 == train(EVERY, "run.dir=plain").weights_sha256


@pytest.mark.parametrize(("hook", "step"), [("metrics", 4), ("evaluation", 6), ("save", 5)])
def test_a_stop_lands_on_its_step_and_the_same_command_resumes(hook, step):
    stopping = callback("Ending", hook=hook, request="stop", after=1)
    stopped = train(EVERY, stopping)
    assert (stopped.state, stopped.step, stopped.checkpoint_step) == ("stopped", step, step)
    if hook == "save":  # What it remembers there is not in that checkpoint, so it asks again.
        stopping = {}
    assert train(EVERY, stopping).weights_sha256 == train(EVERY, "run.dir=plain").weights_sha256


@pytest.mark.parametrize("sharded", [False, True])
def test_a_finish_comes_at_the_same_step_after_a_kill_and_a_resize(sharded):
    finishing = callback("Ending", hook="metrics", request="finish", after=21)
    status = require_same_bits(finishing, {"train.shard_model": sharded})
    assert (status.state, status.step) == ("finished", 21)
    assert "test/loss" in status.metrics


def test_a_run_that_a_callback_has_finished_trains_on_without_it():
    finishing = callback("Ending", hook="evaluation", request="finish", after=1)
    assert [train(EVERY, finishing).step for _ in range(2)] == [6, 6]
    assert train(EVERY).weights_sha256 == train(EVERY, "run.dir=plain").weights_sha256


def test_mistakes_are_refused_before_step_1():
    assert "subclass of raytrain.Callback" in refusal("train.callbacks=[torch.nn:Linear]")
    assert "cannot be imported" in refusal("train.callbacks=absent:Watch")
    assert "train.callbacks.Ending.args do not fit" in refusal(callback("Ending", hok="save"))
    assert "Did you mean train.callbacks.a.args?" in refusal({"train.callbacks.a": {"kind": "a:B", "arg": {}}})
    assert "give each a name" in refusal({"train.callbacks": [{"kind": "a:B"}]})
    with pytest.raises(raytrain.InputError, match=r"Call stop\(\)"):
        train(EVERY, callback("Ending", hook="save", request="finish", after=1))
