"""Hugging Face's containers going in and coming out."""

import pytest
import torch
import transformers as hf

import functional_grads as fg
from tests.conformance.zoo import build
from tests.support import assert_matches
from tests.support.tasks import gradients, sample_rows

pytestmark = pytest.mark.filterwarnings("ignore")


def test_keyword_tensors_in_and_a_model_output_as_aux(device):
    task = build("BERT", device)
    f, params = fg.make_pure(task.model)

    def loss(params, **batch):
        output = f(params, **batch)
        return output.loss, output

    transform = fg.per_sample_grad(loss, has_aux=True)
    rows, output = transform(params, **task.batch[0])
    assert_matches(rows, sample_rows(lambda: build("BERT", device)))
    assert isinstance(output, hf.utils.ModelOutput)
    assert_matches(output.logits, task.model(**task.batch[0]).logits)
    assert fg.explain(transform)(params, **task.batch[0]).route != "loop"


def test_output_that_holds_a_cache(device):
    task = build("GPT-2", device)
    model, x = task.model, task.signal[:1]
    assert model(inputs_embeds=x).past_key_values is not None
    jacobian = fg.pixel_jacobian(lambda x: model(inputs_embeds=x), pixels=fg.at[0, -1, :2])(x)
    expected = torch.autograd.functional.jacobian(
        lambda x: model(inputs_embeds=x).logits[0, -1, :2], x
    )
    assert_matches(jacobian.logits, expected)


def test_lora_gives_rows_for_the_adapters_alone(device):
    _, params = fg.make_pure(build("Llama with LoRA", device).model)
    assert params
    assert all("lora_" in name for name in params)


def test_reformer_whose_backward_pass_reads_seeds_from_its_layers(device):
    sizes = {"hidden_size": 16, "attention_head_size": 8, "feed_forward_size": 16}
    rates = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}
    config = hf.ReformerConfig(
        vocab_size=40,
        num_attention_heads=2,
        attn_layers=["local"],
        axial_pos_shape=(2, 4),
        axial_pos_embds_dim=(8, 8),
        local_attn_chunk_length=4,
        **sizes,
        **rates,
    )
    model = hf.ReformerModel(config).to(device, torch.float64).train()
    ids = torch.randint(3, 39, (3, 8), device=device)
    f, params = fg.make_pure(model)
    rows = fg.per_sample_grad(lambda p, ids: f(p, ids).last_hidden_state.sin().sum())(params, ids)
    for row, one in enumerate(ids.split(1)):
        model.zero_grad()
        expected = gradients(model, lambda one=one: model(one).last_hidden_state.sin().sum())
        assert_matches({name: own[row] for name, own in rows.items()}, expected)
