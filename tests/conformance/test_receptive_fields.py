"""`receptive_field_grad` on the convolutional parts of the architectures."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.conformance.zoo import build
from tests.support import assert_matches
from tests.support.tasks import float64

pytestmark = pytest.mark.filterwarnings("ignore")
LOCAL = {
    "ConvNeXt": lambda m: m.features[:2],
    "DenseNet, checkpointed": lambda m: m.features[:6],
    "MobileNetV2": lambda m: m.features,
    "MobileNetV3, same padding": lambda m: nn.Sequential(m.conv_stem, m.bn1, m.blocks),
    "ResNet": lambda m: nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, m.layer1),
    "ShuffleNetV2": lambda m: nn.Sequential(m.conv1, m.maxpool, m.stage2),
}


@pytest.mark.parametrize("name", LOCAL)
def test_fields(name, device):
    with float64():
        task = build(name, device)
        net, x = LOCAL[name](task.model), task.signal[:2]
        fields = fg.receptive_field_grad(net)(x)
        height, width = fields.values.shape[-2:]
        for i, j in [(0, 0), (1, -1), (-1, 1)]:
            leaf = x.clone().requires_grad_()
            net(leaf)[:, :, i, j].sum().backward()
            padded = F.pad(leaf.grad, (width, width, height, height))
            top, left = (fields.origins[i, j].cpu() + torch.tensor([height, width])).tolist()
            window = padded[..., top : top + height, left : left + width]
            assert_matches(fields.values[:, i, j], window)
            assert_matches(window.abs().sum(), leaf.grad.abs().sum())  # nothing lies outside it


def test_squeeze_and_excitation_makes_the_field_global(device):
    task = build("RegNetY", device)
    net = nn.Sequential(task.model.stem, task.model.trunk_output)
    with pytest.raises(ValueError, match=r"pool|mean"):
        fg.receptive_field_grad(net)(task.signal)
