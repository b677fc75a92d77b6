from functools import partial

import torch
import torch.nn.functional as F
from timm import create_model, models
from torch import nn

from tests.conformance.zoo.base import BATCH, CLASSES, classifier, register
from tests.support.tasks import Task

timm = partial(register, "timm")
TOKENS = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "num_classes": CLASSES}
ATTENTION = {**TOKENS, "depth": 2, "num_heads": 2}


@timm("ViT")
def _():
    return classifier(models.VisionTransformer(**ATTENTION, reg_tokens=1), 3, 16, 16)


@timm("ViT, checkpointed")
def _():
    model = models.VisionTransformer(**ATTENTION, init_values=0.5, qk_norm=True)
    model.set_grad_checkpointing()
    return classifier(model, 3, 16, 16)


@timm("BEiT")
def _():
    return classifier(models.Beit(**ATTENTION, use_rel_pos_bias=True), 3, 16, 16)


@timm("EVA-02")
def _():
    return classifier(models.Eva(**ATTENTION, use_rot_pos_emb=True, swiglu_mlp=True), 3, 16, 16)


@timm("CaiT")
def _():
    return classifier(models.Cait(**ATTENTION, depth_token_only=1), 3, 16, 16)


@timm("XCiT", rounds=True)
def _():
    return classifier(models.Xcit(**{**ATTENTION, "patch_size": 8}, cls_attn_layers=1), 3, 16, 16)


@timm("MLP-Mixer")
def _():
    return classifier(models.MlpMixer(**TOKENS, num_blocks=2), 3, 16, 16)


@timm("PoolFormer")
def _():
    return classifier(
        models.MetaFormer(num_classes=CLASSES, depths=(1, 1), dims=(8, 16)), 3, 16, 16
    )


@timm("LeViT")
def _():
    sizes = {"embed_dim": (16, 32), "key_dim": 4, "depth": (1, 1), "num_heads": (2, 2)}
    return classifier(models.Levit(img_size=32, num_classes=CLASSES, **sizes), 3, 32, 32)


@timm("NFNet")
def _():
    return classifier(create_model("test_nfnet", num_classes=CLASSES), 3, 32, 32)


@timm("ResNetV2 (BiT)")
def _():
    from timm.layers import GroupNormAct, StdConv2d

    layers = {"conv_layer": StdConv2d, "norm_layer": partial(GroupNormAct, num_groups=2)}
    model = models.ResNetV2([1, 1], (16, 32), CLASSES, stem_chs=8, stem_type="fixed", **layers)
    return classifier(model, 3, 16, 16)


@timm("MobileNetV3, same padding")
def _():
    model = create_model("tf_mobilenetv3_small_minimal_100", num_classes=CLASSES)
    model.blocks = model.blocks[:2]
    model.conv_head, model.classifier = nn.Conv2d(24, 8, 1), nn.Linear(8, CLASSES)
    return classifier(model, 3, 17, 17)


class UNet(nn.Module):
    """A timm encoder under the usual decoder: transposed convolutions and skip connections."""

    def __init__(self):
        super().__init__()
        self.encoder = create_model("test_resnet", features_only=True, out_indices=(0, 1, 2))
        widths = self.encoder.feature_info.channels()
        self.ups, self.merges = nn.ModuleList(), nn.ModuleList()
        for deep, shallow in zip(widths[:0:-1], widths[-2::-1], strict=True):
            self.ups.append(nn.ConvTranspose2d(deep, shallow, 2, stride=2))
            self.merges.append(nn.Conv2d(2 * shallow, shallow, 3, padding=1))
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    def forward(self, x):
        *skips, h = self.encoder(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            h = F.relu(merge(torch.cat([up(h), skips.pop()], 1)), inplace=True)
        return F.interpolate(self.head(h), scale_factor=2, mode="bilinear")


@timm("U-Net")
def _():
    x, y = torch.randn(BATCH, 3, 16, 16), torch.randint(CLASSES, (BATCH, 16, 16))
    return Task(
        UNet().eval(), (x, y), lambda net, x, y: F.cross_entropy(net(x), y), x, lambda n, x: n(x)
    )
