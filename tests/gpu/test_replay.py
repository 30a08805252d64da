"""Steps replayed as real CUDA graphs."""

import pytest
import torch

from raytrain.engine.step.graphs import CudaGraph
from tests.support.gpus import NEEDS_CUDA
from tests.support.images import IMAGES
from tests.support.oddities import Plain, config_of
from tests.support.replays import RESNET, Annealed, Replays, notes
from tests.support.runs import LSTM, TRANSFORMER, entries, train

pytestmark = NEEDS_CUDA


class Synchronizing(Annealed):
    """torch does not see this wait coming, so it spoils the capture."""

    def weight(self, rows):
        torch.cuda.synchronize()
        return 1


class TestOnGpu(Replays):
    device = {"cluster.gpus_per_worker": 1}

    @staticmethod
    def install(set_attribute=setattr):
        return CudaGraph

    @pytest.mark.parametrize(("config", "settings"), [(LSTM, TRANSFORMER), (IMAGES, RESNET)])
    def test_a_compiled_loss_is_replayed_with_the_same_bits(self, config, settings):
        self.compare(config, settings, "train.compile=true", "train.steps=12")
        assert self.replays

    def test_training_goes_on_after_a_capture_that_cuda_has_ended(self):
        self.compare(config_of(Plain, Synchronizing), "train.steps=10", graphs="auto")
        assert len(notes()) == 1

    def test_a_profile_shows_the_replay(self):
        train(self.device, "train.profile=6")
        assert any("  replay" in (entry.text or "") for entry in entries())
