"""Real weights on real photographs, digits and sentences, in float64."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from skimage import data
from sklearn.datasets import load_digits
from torch import nn

import functional_grads as fg
from tests.support import assert_matches
from tests.support.tasks import sample
from tests.support.trials import Outcome

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def photographs(size, device):
    """An astronaut, a cat and a cup of coffee, roughly standardised."""
    images = (
        torch.from_numpy(load()).movedim(-1, 0)[None] / 255
        for load in (data.astronaut, data.chelsea, data.coffee)
    )
    x = torch.cat([F.interpolate(image, size, mode="area") for image in images])
    return ((x - 0.45) / 0.225).to(device, torch.float64)


def loop_norms(model, loss, *batch):
    """Each parameter's gradient norm for each sample, without ever holding the rows."""
    names, params = zip(*model.named_parameters(), strict=True)
    count = len(batch[0] if isinstance(batch[0], torch.Tensor) else batch[0]["input_ids"])
    rows = (
        torch.autograd.grad(loss(model, *sample(batch, i)), params, materialize_grads=True)
        for i in range(count)
    )
    norms = torch.stack([torch.stack([g.norm() for g in row]) for row in rows])
    return dict(zip(names, norms.T, strict=True))


def norms_of(model, loss, *batch):
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(
        lambda p, *batch: loss(lambda *a, **k: f(p, *a, **k), *batch),
        reduce=fg.reduce.norm(per_leaf=True),
    )
    route = fg.explain(transform)(params, *batch).route
    return Outcome(transform(params, *batch), loop_norms(model, loss, *batch), route)


@pytest.fixture
def resnet(pretrained, device):
    model = pretrained(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True))
    return model.to(device, torch.float64).eval()


def classify(net, x, y):
    return F.cross_entropy(net(x), y)


def test_resnet_rows_and_norms_on_photographs(resnet, device):
    x, y = photographs(64, device), torch.tensor([834, 285, 967], device=device)
    outcome = norms_of(resnet, classify, x, y)
    assert outcome.error < 1e-9
    assert outcome.route == "factored"
    f, params = fg.make_pure(resnet)
    rows = fg.per_sample_grad(lambda p, x, y: F.cross_entropy(f(p, x), y))(params, x, y)
    classify(resnet, x[1:2], y[1:2]).backward()
    assert_matches(
        {n: g[1] for n, g in rows.items()}, {n: p.grad for n, p in resnet.named_parameters()}
    )


def test_resnet_input_gradients_on_digits(resnet, device):
    digits = torch.from_numpy(load_digits().images[:4]).to(device)[:, None] / 16
    x = F.interpolate(digits, 32).repeat(1, 3, 1, 1)

    def confidence(x):
        return resnet(x).softmax(1).amax(1)

    actual = fg.per_sample_grad(confidence)(x)
    assert_matches(actual, torch.autograd.grad(confidence(x.requires_grad_()).sum(), x)[0])


def test_resnet_patch_of_a_photograph(resnet, device):
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1)
    x, where = photographs(320, device)[:1], fg.at[:, :, 100:116, 200:216]
    transform = fg.input_patch_grad(stem, where)
    assert fg.explain(transform)(x).route == "cone"
    actual = transform(x)
    assert_matches(actual, torch.autograd.grad(stem(x.requires_grad_()).sum(), x)[0][where])


def test_dinov2_token_features_on_a_photograph(pretrained, device):
    model = pretrained(lambda: hf.AutoModel.from_pretrained("facebook/dinov2-small"))
    model, x = model.to(device, torch.float64).eval(), photographs(56, device)[1:2]
    f, params = fg.make_pure(model)
    where = fg.at[0, 5:7, 3]
    transform = fg.pixel_jacobian(
        lambda p, x: f(p, x).last_hidden_state, pixels=where, reduce=fg.reduce.norm()
    )
    assert fg.explain(transform)(params, x).route == "factored"
    weights = list(model.parameters())
    expected = [
        nn.utils.get_total_norm(
            torch.autograd.grad(v, weights, retain_graph=True, materialize_grads=True)
        )
        for v in model(x).last_hidden_state[where]
    ]
    assert_matches(transform(params, x), torch.stack(expected))


def test_distilgpt2_on_padded_sentences(pretrained, device):
    name = "distilbert/distilgpt2"
    model = pretrained(lambda: hf.AutoModelForCausalLM.from_pretrained(name))
    tokenizer = pretrained(lambda: hf.AutoTokenizer.from_pretrained(name))
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The cat sat on the mat, and the mat sat on the floor.", "It rains.", "Who is there?"]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    outcome = norms_of(model.to(device, torch.float64).eval(), lambda net, b: net(**b).loss, batch)
    assert outcome.error < 1e-5  # the model's own loss is in float32
    assert outcome.route == "factored"
