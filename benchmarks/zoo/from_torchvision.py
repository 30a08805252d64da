"""torchvision's classifiers, detectors, segmenters and video models."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models, ops
from torchvision.models import detection, segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.efficientnet import FusedMBConvConfig, MBConvConfig
from torchvision.models.googlenet import BasicConv2d, Inception, InceptionAux
from torchvision.models.regnet import BlockParams
from torchvision.models.segmentation.fcn import FCNHead
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

import raytrain
from benchmarks.zoo.case import ADAMW, SGD, case
from benchmarks.zoo.datasets import CLASSES, DoubleImages, DoubleObjects, Images, Objects, Segments, Videos
from benchmarks.zoo.tasks import Classification, SeveralHeads

_PYRAMID_WIDTH = 32
_DETECTOR = {"min_size": 48, "max_size": 64}


class Detection(raytrain.Task):
    """A detector returns its losses in training, and its detections in evaluation."""

    def loss(self, rows):
        images, targets = rows
        losses = self.model(list(images), list(targets))
        return raytrain.Loss.mean(sum(losses.values()), len(images), **losses)

    def evaluate(self, rows):
        images, _ = rows
        doubts = [1 - found["scores"][0] for found in self.model(list(images))]
        return raytrain.Loss(torch.stack(doubts).sum(), len(images))


class Segmentation(raytrain.Task):
    """Adds the losses of a segmenter's main and auxiliary heads."""

    def loss(self, rows):
        losses = [F.cross_entropy(logits, rows["labels"]) for logits in self.model(rows["pixel_values"]).values()]
        return raytrain.Loss.mean(sum(losses), rows["labels"].numel())


@case(Classification, Images, SGD)
def regnet(norm_layer=None):
    stages = BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, CLASSES, stem_width=8, norm_layer=norm_layer)


@case(Classification, Images, SGD)
def efficientnet_v2():
    stages = [FusedMBConvConfig(1, 3, 1, 8, 8, 1), FusedMBConvConfig(2, 3, 2, 8, 16, 2)]
    stages.append(MBConvConfig(2, 3, 2, 16, 24, 2))
    return models.EfficientNet(stages, dropout=0.2, stochastic_depth_prob=0.4, num_classes=CLASSES, last_channel=32)


@case(Classification, Images, SGD)
def densenet_checkpointed():
    return models.DenseNet(8, (2, 2), 16, drop_rate=0.1, num_classes=CLASSES, memory_efficient=True)


def _narrow_convolution(inputs, outputs, **options):
    return BasicConv2d(inputs if inputs == 3 else inputs // 8, outputs // 8, **options)


@case(SeveralHeads, DoubleImages, SGD, size=64)
def googlenet_float64():
    """It is so deep that in float32, rounding alone would make the losses of two plain loops differ by 1%."""
    blocks = [partial(block, conv_block=_narrow_convolution) for block in (Inception, InceptionAux)]
    model = models.GoogLeNet(CLASSES, init_weights=False, blocks=[_narrow_convolution, *blocks])
    model.fc = nn.Linear(128, CLASSES)
    for head in (model.aux1, model.aux2):
        head.fc1 = nn.Linear(256, 32)
        head.fc2 = nn.Linear(32, CLASSES)
    return model.double()


@case(Classification, Images, ADAMW)
def swin_v2():
    layers = {"block": SwinTransformerBlockV2, "downsample_layer": PatchMergingV2}
    return models.SwinTransformer([4, 4], 16, [2, 1], [2, 4], [4, 4], num_classes=CLASSES, **layers)


@case(Classification, Videos, ADAMW, size=16)
def video_swin():
    return models.video.SwinTransformer3d([2, 2, 2], 16, [2, 1], [2, 4], [2, 4, 4], num_classes=CLASSES)


def _backbone(norm_layer=None):
    """Returns a RegNet's stem and its two stages, which have 16 and 32 channels."""
    model = regnet(norm_layer)
    stages = nn.Sequential()
    for name, stage in [("stem", model.stem), *model.trunk_output.named_children()]:
        stages.add_module(name, stage)
    return stages


def _pyramid(norm_layer=None):
    return BackboneWithFPN(_backbone(norm_layer), {"block1": "0", "block2": "1"}, [16, 32], _PYRAMID_WIDTH)


def _anchors():
    return AnchorGenerator(((12,), (20,), (32,)), ((0.5, 1.0, 2.0),) * 3)


def _two_stages():
    return {
        **_DETECTOR,
        "rpn_anchor_generator": _anchors(),
        "rpn_pre_nms_top_n_train": 16,
        "rpn_pre_nms_top_n_test": 16,
        "rpn_batch_size_per_image": 32,
        "box_batch_size_per_image": 16,
        "box_roi_pool": ops.MultiScaleRoIAlign(["0", "1"], 3, 2),
        "box_head": TwoMLPHead(_PYRAMID_WIDTH * 3 * 3, 32),
        "box_predictor": FastRCNNPredictor(32, CLASSES),
    }


@case(Detection, Objects, SGD, size=48)
def faster_rcnn():
    """As when it is fine-tuned, its first layer and its BatchNorm are frozen."""
    backbone = _pyramid(ops.FrozenBatchNorm2d)
    backbone.body.stem.requires_grad_(False)
    return detection.FasterRCNN(backbone, **_two_stages())


@case(Detection, Objects, SGD, size=48)
def mask_rcnn():
    return detection.MaskRCNN(
        _pyramid(),
        mask_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 4, 2),
        mask_head=MaskRCNNHeads(_PYRAMID_WIDTH, [16], 1),
        mask_predictor=MaskRCNNPredictor(16, 16, CLASSES),
        box_detections_per_img=4,
        **_two_stages(),
    )


@case(Detection, Objects, SGD, size=48)
def retinanet():
    limits = {"score_thresh": 0.0, "topk_candidates": 16}
    return detection.RetinaNet(_pyramid(), CLASSES, anchor_generator=_anchors(), **limits, **_DETECTOR)


@case(Detection, DoubleObjects, SGD, size=48)
def fcos_float64():
    """In float32, rounding flips a ReLU on some processors, and the losses of two plain loops then differ by 1e-5."""
    limits = {"score_thresh": 0.0, "topk_candidates": 16}
    anchors = AnchorGenerator(((4,), (8,), (16,)), ((1.0,),) * 3)
    return detection.FCOS(_pyramid(), CLASSES, anchor_generator=anchors, **limits, **_DETECTOR).double()


@case(Detection, Objects, SGD, size=48)
def ssd():
    backbone = IntermediateLayerGetter(_backbone(), {"block1": "0", "block2": "1"})
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2], [2]]), (48, 48), CLASSES, topk_candidates=16)


@case(Segmentation, Segments, SGD)
def deeplab_v3():
    backbone = IntermediateLayerGetter(_backbone(), {"block1": "aux", "block2": "out"})
    head = nn.Sequential(segmentation.deeplabv3.ASPP(32, [1, 2], 16), nn.Conv2d(16, CLASSES, 1))
    return segmentation.DeepLabV3(backbone, head, FCNHead(16, CLASSES))
