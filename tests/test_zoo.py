"""The quick part of benchmarks/zoo. tests/vision has its torchvision and timm cases."""

from tests.support.zoo import require_no_miss


def test_models_of_transformers_and_diffusers_match_a_plain_loop_and_resume_on_more_workers():
    require_no_miss("transformers/bert_unused_pooler", "transformers/mixtral", "diffusers/dit")
