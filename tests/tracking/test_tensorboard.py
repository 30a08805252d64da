import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.images import IMAGES
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import LSTM, TRANSFORMER, curve, stored, train, warnings

pytestmark = pytest.mark.usefixtures("corpus", "images")


def events():
    return EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()


def test_a_resumed_run_has_each_step_once_and_true_histograms():
    settings = ["tracking.tensorboard=true", "log.histogram_steps=15", "checkpoint.every_steps=10"]
    train_on(1, *settings, setup=KillAfter(17))
    assert train(*settings).weights_sha256 == train("run.dir=plain").weights_sha256
    logged = [(event.step, pytest.approx(event.value)) for event in events().Scalars("train/loss")]
    assert logged == list(curve("train/loss").items())
    assert [event.step for event in events().Histograms("gradients/output.bias")] == [1, 15, 30]
    last = events().Histograms("weights/output.weight")[-1].histogram_value
    weights = stored()["output.weight"]
    assert (last.min, last.max, sum(last.bucket)) == (weights.min(), weights.max(), weights.numel())


@pytest.mark.parametrize(
    ("config", "settings", "operation"),
    [
        (LSTM, {}, "lstm"),
        (LSTM, TRANSFORMER, "attention"),
        (IMAGES, {"task.kind": "gan", "model.width": 4}, "convolution"),
    ],
)
def test_the_graph_is_the_models(config, settings, operation):
    train(settings, "tracking.tensorboard=true", "train.steps=1", config=config)
    assert not warnings()
    assert any(operation in node.op for node in events().Graph().node)
