"""The quick part of benchmarks/zoo that needs torchvision and timm."""

import pytest

from tests.support.zoo import require_no_miss

pytestmark = pytest.mark.vision


def test_models_of_torchvision_and_timm_match_a_plain_loop_and_resume_on_more_workers():
    require_no_miss("torchvision/faster_rcnn", "torchvision/densenet_checkpointed", "timm/levit", "timm/deit_distilled")
