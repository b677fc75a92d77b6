from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models
from torchvision.models import convnext, detection, efficientnet, regnet, resnet, segmentation
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2
from torchvision.ops import Conv2dNormActivation

from tests.conformance.zoo.base import BATCH, CLASSES, classifier, register
from tests.support.tasks import Task

torchvision = partial(register, "torchvision")


def _resnet():
    model = models.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3 = model.layer4 = nn.Identity()  # the widths are fixed, and these stages are wide
    model.fc = nn.Linear(128, CLASSES)
    return model


@torchvision("ResNet")
def _():
    return classifier(_resnet(), 3, 16, 16)


@torchvision("MobileNetV2")
def _():
    stages = [[1, 8, 1, 1], [2, 16, 2, 2]]
    return classifier(models.MobileNetV2(CLASSES, 0.25, stages), 3, 16, 16)


@torchvision("EfficientNet, train mode")
def _():
    stages = [
        efficientnet.FusedMBConvConfig(1, 3, 1, 8, 8, 1),
        efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2),
    ]
    model = models.EfficientNet(stages, 0.0, 0.0, num_classes=CLASSES, last_channel=16)
    task = classifier(model, 3, 16, 16)
    model.train()
    return replace(task, batch_norm="running")


@torchvision("DenseNet, checkpointed")
def _():
    model = models.DenseNet(4, (2, 2), 8, 2, num_classes=CLASSES, memory_efficient=True)
    return classifier(model, 3, 16, 16)


@torchvision("ShuffleNetV2")
def _():
    return classifier(models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16], CLASSES), 3, 32, 32)


@torchvision("RegNetY")
def _():
    blocks = regnet.BlockParams([1, 1], [8, 16], [4, 4], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return classifier(models.RegNet(blocks, CLASSES, stem_width=8), 3, 16, 16)


@torchvision("ConvNeXt")
def _():
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return classifier(models.ConvNeXt(stages, num_classes=CLASSES), 3, 16, 16)


@torchvision("VisionTransformer")
def _():
    return classifier(models.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=CLASSES), 3, 16, 16)


@torchvision("Swin")
def _():
    model = models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=CLASSES)
    return classifier(model, 3, 16, 16)


@torchvision("SwinV2")
def _():
    parts = {"block": SwinTransformerBlockV2, "downsample_layer": PatchMergingV2}
    model = models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=CLASSES, **parts)
    return classifier(model, 3, 16, 16)


@torchvision("R(2+1)D video ResNet")
def _():
    video = models.video.resnet
    model = video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.BasicStem)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, CLASSES)
    return classifier(model, 3, 2, 8, 8)


class _TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        self.low = Conv2dNormActivation(3, 8, stride=2, activation_layer=nn.Hardswish)
        self.high = Conv2dNormActivation(8, 16, stride=2, dilation=2)

    def forward(self, x):
        low = self.low(x)
        return {"low": low, "high": self.high(low)}


@torchvision("LR-ASPP")
def _():
    x, y = torch.randn(BATCH, 3, 16, 16), torch.randint(CLASSES, (BATCH, 16, 16))
    y[0, :4] = 255
    return Task(
        segmentation.LRASPP(_TwoScales(), 8, 16, CLASSES, 8).eval(),
        (x, y),
        lambda net, x, y: F.cross_entropy(net(x)["out"], y, ignore_index=255),
        x,
        lambda net, x: net(x)["out"],
    )


@torchvision("RetinaNet", loops="lists of images and targets")
def _():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.GroupNorm(2, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((4, 8),), ((1.0,),))
    model = detection.RetinaNet(backbone, CLASSES, 16, 32, anchor_generator=anchors)
    images = [torch.rand(3, 16, 16 + 4 * i) for i in range(BATCH)]
    boxes = torch.tensor([[0.0, 0, 8, 8], [4, 4, 12, 13], [8, 1, 15, 9]])
    targets = [{"boxes": boxes[: i + 1], "labels": torch.arange(i + 1)} for i in range(BATCH)]

    def losses(net, x):
        moved = [{"boxes": t["boxes"].to(x), "labels": t["labels"].to(x.device)} for t in targets]
        return torch.stack(list(net(list(x), moved).values()))

    return Task(
        model.train(),
        (images, targets),
        lambda net, images, targets: sum(net(images, targets).values()),
        torch.rand(BATCH, 3, 16, 16),
        losses,
        in_dims=(None, "items", "items"),
    )
