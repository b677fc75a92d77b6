"""Small models, one for each way of using a weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Formula(nn.Module):
    def __init__(self, formula, **shapes):
        super().__init__()
        self.formula = formula
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 3))

    def forward(self, x):
        return self.formula(self, x)


class Through(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


class Use(NamedTuple):
    model: Callable
    sample: tuple
    tokens: int = 0
    """If set, the input is integers below this."""
    dense: int = 0
    """How many parameters are expected to make dense rows or none."""

    def build(self, count, device):
        model = self.model().to(device, torch.float64)
        for p in model.parameters():
            p.data.add_(torch.randn_like(p) / 8)
        if self.tokens:
            return model, torch.randint(self.tokens, (count, *self.sample), device=device)
        return model, torch.randn(count, *self.sample, dtype=torch.float64, device=device)


def formula(sample, fn, tokens=0, dense=0, **shapes):
    return Use(lambda: Formula(fn, **shapes), sample, tokens, dense)


def _tied(m, x):
    return F.linear(F.embedding(x, m.w).tanh(), m.w)


def _eval_batch_norm():
    norm = nn.BatchNorm2d(3).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(2, 3, 1), norm, nn.ReLU(inplace=True))


USES = {
    "linear": Use(lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(True), nn.Linear(6, 3)), (4,)),
    "few tokens": Use(lambda: nn.Sequential(nn.Linear(24, 30), nn.ReLU(True)), (2, 24)),
    "many tokens": Use(lambda: nn.Linear(3, 2), (5, 8, 3)),
    "addmm": formula((4,), lambda m, x: torch.addmm(m.b, x, m.w), w=(4, 5), b=(5,)),
    "scaled addmm": formula((4,), lambda m, x: torch.addmm(x, x, m.w, beta=2, alpha=3), w=(4, 4)),
    "matmul": formula((2, 4), lambda m, x: m.v @ (x @ m.w), w=(4, 5), v=(3, 2)),
    "einsum": formula((2, 4), lambda m, x: torch.einsum("btd,hkd->bhtk", x, m.w), w=(2, 3, 4)),
    "einsum, input first": formula(
        (2, 4), lambda m, x: torch.einsum("de,...d->...e", m.w, x), w=(4, 3)
    ),
    "reused and transposed": formula((2, 9), lambda m, x: (x @ m.w).tanh() @ m.w.T, w=(9, 12)),
    "bands": formula((4,), lambda m, x: F.linear(x, m.w[:2]) * F.linear(x, m.w[3:5]), w=(6, 4)),
    "overlapping bands": formula((4,), lambda m, x: (x @ m.w[:3].T) * (x @ m.w[1:].T), w=(4, 4)),
    "columns": formula((4,), lambda m, x: (x @ m.w[:, :3]) * (x @ m.w[:, 2:]), w=(4, 5)),
    "known and unknown": formula(
        (4,), lambda m, x: x @ m.w @ m.v * m.w.exp().sum(), dense=1, w=(4, 3), v=(3, 3)
    ),
    "unused": formula((4,), lambda m, x: x @ m.w, dense=1, w=(4, 3), spare=(2, 2)),
    "conv1d": Use(lambda: nn.Conv1d(2, 3, 4, padding="same", dilation=1), (2, 7)),
    "conv2d": Use(lambda: nn.Conv2d(2, 3, (3, 2), stride=2, padding=1, dilation=(1, 2)), (2, 7, 6)),
    "wide conv2d": Use(lambda: nn.Conv2d(8, 12, 3, padding=1, padding_mode="reflect"), (8, 2, 2)),
    "wide strided conv2d": Use(lambda: nn.Conv2d(8, 12, 3, stride=2, padding=1), (8, 4, 3)),
    "grouped conv2d": Use(lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5)),
    "conv3d": Use(lambda: nn.Conv3d(2, 2, 2, padding=(0, 1, 0)), (2, 3, 3, 3)),
    "transposed": Use(lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1, output_padding=1), (2, 3, 4)),
    "grouped transposed": Use(lambda: nn.ConvTranspose1d(4, 2, 3, groups=2, dilation=2), (4, 5)),
    "reused conv": Use(lambda: Through(nn.Conv2d(2, 2, 2), lambda c, x: c(c(x).tanh())), (2, 5, 5)),
    "frames": Use(
        lambda: Through(nn.Conv2d(2, 2, 2), lambda c, x: c(x.flatten(0, 1))), (3, 2, 4, 4)
    ),
    "embedding": Use(lambda: nn.Embedding(6, 3, padding_idx=0), (7,), tokens=6),
    "by frequency": Use(lambda: nn.Embedding(4, 3, scale_grad_by_freq=True), (7,), tokens=4),
    "tied embedding": formula((4,), _tied, tokens=20, w=(20, 16)),
    "layer norm": Use(lambda: nn.LayerNorm((2, 3)), (4, 2, 3)),
    "rms norm": Use(lambda: nn.RMSNorm(5), (4, 5)),
    "group norm": Use(lambda: nn.GroupNorm(2, 4), (4, 3, 2)),
    "batch norm": Use(_eval_batch_norm, (2, 3, 3)),
    "attention": Use(
        lambda: Through(
            nn.MultiheadAttention(8, 2, batch_first=True), lambda a, x: a(x[:, :2], x, x.sin())[0]
        ),
        (3, 8),
    ),
    "lstm": Use(lambda: Through(nn.LSTM(3, 4, 2, batch_first=True), lambda r, x: r(x)[0]), (3, 3)),
}
