"""timm's classifiers. Its `test_` models are its own shrunk ones."""

import timm

from benchmarks.zoo.case import ADAMW, SGD, case
from benchmarks.zoo.datasets import CLASSES, Images
from benchmarks.zoo.tasks import Classification, SeveralHeads


def _create(name, **options):
    return timm.create_model(name, num_classes=CLASSES, **options)


@case(Classification, Images, SGD, size=64)
def resnet_dropblock():
    return _create("test_resnet", drop_block_rate=0.1, drop_path_rate=0.2)


@case(Classification, Images, SGD)
def nfnet():
    return _create("test_nfnet", drop_path_rate=0.2)


@case(Classification, Images, SGD, size=64)
def efficientnet_evonorm():
    return _create("test_efficientnet_evos", drop_rate=0.2)


@case(Classification, Images, ADAMW)
def convnext_v2():
    return _create("convnextv2_atto", depths=(1, 1, 2, 1), dims=(8, 16, 24, 32), drop_path_rate=0.3)


@case(Classification, Images, ADAMW)
def vit_checkpointed():
    model = _create("test_vit", img_size=32, patch_size=8, depth=2, patch_drop_rate=0.25, drop_path_rate=0.2)
    model.set_grad_checkpointing()
    return model


@case(SeveralHeads, Images, ADAMW)
def deit_distilled():
    model = _create("deit_tiny_distilled_patch16_224", img_size=32, patch_size=8, embed_dim=24, depth=2)
    model.set_distilled_training()
    return model


@case(Classification, Images, ADAMW)
def eva_rotary():
    return _create("eva02_tiny_patch14_224", img_size=32, patch_size=8, embed_dim=48, depth=2)


@case(Classification, Images, ADAMW, size=64)
def levit():
    """In evaluation it caches its attention biases in an attribute."""
    return timm.models.Levit(64, num_classes=CLASSES, embed_dim=(32, 48), key_dim=8, depth=(1, 1), num_heads=(2, 3))


@case(Classification, Images, ADAMW, size=64)
def tiny_vit():
    """It has a cache like LeViT's."""
    sizes = {"embed_dims": (8, 16, 32), "depths": (1, 1, 1), "num_heads": (1, 2, 4), "window_sizes": (4, 4, 4)}
    return timm.models.TinyVit(num_classes=CLASSES, **sizes)


@case(Classification, Images, ADAMW)
def xcit():
    return timm.models.Xcit(32, 8, num_classes=CLASSES, embed_dim=32, depth=2, num_heads=2, cls_attn_layers=1)


@case(Classification, Images, ADAMW)
def mlp_mixer():
    return timm.models.MlpMixer(CLASSES, img_size=32, patch_size=8, num_blocks=2, embed_dim=32, drop_path_rate=0.2)
