import pytest
import torch

from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import TRANSFORMER, curve, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device"),
    pytest.mark.usefixtures("corpus"),
]
ON_GPU = {"cluster.gpus_per_worker": 1, "train.exact": True, "checkpoint.every_steps": 7}


@pytest.mark.parametrize("model", [{}, TRANSFORMER])
def test_a_killed_and_resized_gpu_run_ends_with_the_same_bits(model):
    unbroken = train(ON_GPU, model, "run.dir=unbroken")
    assert curve("train/loss", "unbroken")[30] < curve("train/loss", "unbroken")[1]
    train_on(1, ON_GPU, model, setup=KillAfter(17))
    assert finish_on(2, ON_GPU, model).weights_sha256 == unbroken.weights_sha256


@pytest.mark.filterwarnings("error:.*contiguous chunk")
def test_weight_drop_trains_evaluates_and_reloads_under_cudnn():
    settings = [ON_GPU, {"model.kind": "awd_lstm", "model.embedding": 8, "eval.every_steps": 5}]
    unbroken = train(*settings, "run.dir=unbroken")
    train(*settings, "train.steps=12")
    assert train(*settings).weights_sha256 == unbroken.weights_sha256
