"""The models that the per-sample and patch benchmarks run, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Parts = tuple[nn.Module, Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    """A classifier and one batch: `model(x)` gives logits, classes last, for the labels `y`."""

    model: nn.Module
    x: Tensor
    y: Tensor

    def one_pass(self) -> tuple[Tensor, ...]:
        """An ordinary batched forward and backward pass: the unit of time and of memory."""
        loss = mean_loss(self.model(self.x), self.y)
        return torch.autograd.grad(loss, list(self.model.parameters()))


def mean_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy, averaged over samples and tokens."""
    return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def sample_losses(logits: Tensor, y: Tensor) -> Tensor:
    """Each sample's `mean_loss`, shape `(B,)`."""
    losses = F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="none")
    return losses.view(len(y), -1).mean(1)


class LanguageModel(nn.Module):
    """A Hugging Face causal model as a function from token ids to logits."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.batched_positions = False  # libraries that hook modules need a batch axis on each

    def forward(self, ids: Tensor) -> Tensor:
        positions = None
        if self.batched_positions:
            positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        return self.inner(ids, position_ids=positions, use_cache=False).logits


class Recurrent(nn.Module):
    """An embedding, an LSTM, and a linear head on the last step."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5000, 128)
        self.lstm = nn.LSTM(128, 256, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


class Mixture(nn.ModuleList):
    """Each token goes to two of eight experts, which gather their own tokens."""

    def forward(self, x: Tensor) -> Tensor:
        *experts, router = self
        tokens = x.flatten(0, 1)
        share, chosen = router(tokens).softmax(1).topk(2)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            token, slot = torch.where(chosen == number)
            out.index_add_(0, token, expert(tokens[token]).tanh() * share[token, slot, None])
        return out.view_as(x)


def _mlp(n: int) -> Parts:
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    return model, torch.randn(n, 784), torch.randint(10, (n,))


def _cnn(n: int) -> Parts:
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*features, *head), torch.randn(n, 1, 28, 28), torch.randint(10, (n,))


def _tiny_mlp(n: int) -> Parts:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    return model, torch.randn(n, 16), torch.randint(4, (n,))


def _resnet(name: str, side: int, n: int) -> Parts:
    from torchvision.models import get_model

    model = get_model(name, num_classes=10, norm_layer=partial(nn.GroupNorm, 32))
    return model, torch.randn(n, 3, side, side), torch.randint(10, (n,))


def _vit(size: str, side: int, n: int, **options: int) -> Parts:
    import timm

    model = timm.create_model(f"vit_{size}_patch16_224", img_size=side, num_classes=10, **options)
    return model, torch.randn(n, 3, side, side), torch.randint(10, (n,))


def _gpt2(
    n: int, *, layers: int, width: int, heads: int, words: int, tokens: int, dropout: float = 0.0
) -> Parts:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=heads,
        n_positions=tokens,
        vocab_size=words,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
    )
    ids = torch.randint(words, (n, tokens + 1))
    return LanguageModel(GPT2LMHeadModel(config)), ids[:, :-1].clone(), ids[:, 1:].clone()


def _convnext(n: int) -> Parts:
    import timm

    model = timm.create_model("convnext_atto", num_classes=10)
    return model, torch.randn(n, 3, 96, 96), torch.randint(10, (n,))


def _llama(n: int) -> Parts:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 8192}
    config = LlamaConfig(num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, **sizes)
    ids = torch.randint(8192, (n, 65))
    return LanguageModel(LlamaForCausalLM(config)), ids[:, :-1].clone(), ids[:, 1:].clone()


def _lstm(n: int) -> Parts:
    return Recurrent(), torch.randint(5000, (n, 32)), torch.randint(10, (n,))


thin_gpt2 = partial(_gpt2, layers=12, width=16, heads=2, words=64, tokens=8)
_gpt2_small = partial(_gpt2, layers=12, width=768, heads=12, words=50257, tokens=512, dropout=0.1)

# name: (builder, batch on a CPU, batch on CUDA)
Table = dict[str, tuple[Callable[[int], Parts], int, int]]
PER_SAMPLE: Table = {
    "mlp": (_mlp, 128, 1024),
    "cnn": (_cnn, 64, 1024),
    "resnet18": (partial(_resnet, "resnet18", 64), 32, 256),
    "vit": (partial(_vit, "tiny", 96), 32, 256),
    "gpt2": (partial(_gpt2, layers=4, width=256, heads=4, words=8192, tokens=64), 16, 256),
    "lstm": (_lstm, 32, 512),
}
# So narrow that their time is Python's and the dispatcher's, as any model's is on a fast GPU.
HOST_BOUND: Table = {
    "thin-vit": (partial(_vit, "tiny", 32, embed_dim=16, num_heads=2), 4, 4),
    "thin-gpt2": (thin_gpt2, 4, 4),
    "thin-gpt2-dropout": (partial(thin_gpt2, dropout=0.1), 32, 32),
    "tiny-mlp": (_tiny_mlp, 32, 32),
}
GPU_SIZED: Table = {
    "vit-b": (partial(_vit, "base", 224), 64, 64),
    "gpt2-small": (_gpt2_small, 16, 16),
    "resnet50": (partial(_resnet, "resnet50", 224), 64, 64),
}
MODERN: Table = {"convnext": (_convnext, 32, 256), "llama": (_llama, 16, 256)}
ALL = PER_SAMPLE | HOST_BOUND | GPU_SIZED | MODERN
LIBRARIES = ("torchvision", "timm", "transformers.models.gpt2.modeling_gpt2")


def batch_size(name: str, device: torch.device) -> int:
    """The usual batch of a per-sample workload."""
    _, on_cpu, on_cuda = ALL[name]
    return on_cuda if device.type == "cuda" else on_cpu


def per_sample(name: str, device: torch.device, batch: int | None = None) -> Workload:
    """The named workload, with the same weights and inputs at every call."""
    torch.manual_seed(0)
    model, x, y = ALL[name][0](batch or batch_size(name, device))
    return Workload(model.to(device), x.to(device), y.to(device))


def mixture(width: int, device: torch.device) -> Workload:
    torch.manual_seed(0)
    model = Mixture(nn.Linear(width, n) for n in [width] * 8 + [8])
    x, y = torch.randn(32, 16, width), torch.randint(width, (32, 16))
    return Workload(model.to(device), x.to(device), y.to(device))


def stem(device: torch.device | str = "cpu") -> nn.Module:
    """ResNet-18 to the end of its first stage, in eval mode: field 43, stride 4."""
    from torchvision.models import resnet18

    torch.manual_seed(0)
    net = resnet18()
    return nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1).eval().to(device)
