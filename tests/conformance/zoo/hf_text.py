"""Language models, on a padded `BatchEncoding` with `labels=`."""

from functools import partial

import torch
import transformers as hf

from tests.conformance.zoo.base import BATCH, CLASSES, register
from tests.support.tasks import Task

transformers = partial(register, "transformers")
VOCABULARY, WIDTH, LENGTH = 24, 16, 6
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**TOKENS, **ENCODER, "max_position_embeddings": 16}
DECODER = {**TEXT, "num_key_value_heads": 1}
SEQ2SEQ = {
    "d_model": WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}


def own_loss(net, batch):
    return net(**batch).loss


def _task(model, labels=None, decoder=False):
    """The labels default to the tokens themselves. The first sample has no padding."""
    mask = (torch.arange(LENGTH) < torch.tensor([LENGTH, 4, 3])[:, None]).long()
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH)) * mask
    labels = ids.masked_fill(mask == 0, -100) if labels is None else labels
    batch = hf.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels})

    def logits(net, embeddings):
        extra = {"decoder_input_ids": ids[:, :3].to(embeddings.device)} if decoder else {}
        return net(
            inputs_embeds=embeddings, attention_mask=mask.to(embeddings.device), **extra
        ).logits

    return Task(model.eval(), (batch,), own_loss, torch.randn(BATCH, LENGTH, WIDTH), logits)


def _classes(*shape):
    return torch.randint(CLASSES, (BATCH, *shape))


@transformers("BERT")
def _():
    return _task(hf.BertForMaskedLM(hf.BertConfig(**TEXT)))


@transformers("RoBERTa")
def _():
    config = hf.RobertaConfig(**TEXT, num_labels=CLASSES)
    return _task(hf.RobertaForSequenceClassification(config), _classes())


@transformers("ALBERT")
def _():
    config = hf.AlbertConfig(**TEXT, embedding_size=WIDTH, num_labels=CLASSES)
    return _task(hf.AlbertForTokenClassification(config), _classes(LENGTH))


@transformers("DeBERTa-v2", rounds=True)
def _():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    config = hf.DebertaV2Config(**TEXT, **relative, num_labels=CLASSES, pooler_hidden_size=WIDTH)
    return _task(hf.DebertaV2ForTokenClassification(config), _classes(LENGTH))


def _gpt2():
    config = hf.GPT2Config(**TOKENS, n_embd=WIDTH, n_layer=2, n_head=2, n_positions=16)
    return hf.GPT2LMHeadModel(config)


@transformers("GPT-2", rounds=True)
def _():
    return _task(_gpt2())


@transformers("Llama", rounds=True)
def _():
    return _task(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)))


@transformers("Llama, checkpointed", rounds=True)
def _():
    task = _task(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, use_cache=False)))
    task.model.train().gradient_checkpointing_enable()
    return task


@register("peft", "Llama with LoRA", rounds=True)
def _():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return _task(peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), config))


@transformers("Gemma 2", rounds=True)
def _():
    return _task(hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=4)))


@transformers("OPT", rounds=True)
def _():
    sizes = {key: value for key, value in TEXT.items() if key != "intermediate_size"}
    return _task(hf.OPTForCausalLM(hf.OPTConfig(**sizes, ffn_dim=32, word_embed_proj_dim=WIDTH)))


@transformers("BLOOM", rounds=True)
def _():
    config = hf.BloomConfig(**TOKENS, hidden_size=WIDTH, n_layer=2, n_head=2)
    return _task(hf.BloomForCausalLM(config))


@transformers("Mamba", rounds=True)
def _():
    config = hf.MambaConfig(**TOKENS, hidden_size=WIDTH, state_size=4, num_hidden_layers=1)
    return _task(hf.MambaForCausalLM(config))


@transformers("Mixtral (mixture of experts)", rounds=True)
def _():
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, experts_implementation="eager")
    return _task(hf.MixtralForCausalLM(config))


@transformers("T5", rounds=True)
def _():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=0)
    return _task(hf.T5ForConditionalGeneration(config), decoder=True)


@transformers("BART")
def _():
    config = hf.BartConfig(**TOKENS, **SEQ2SEQ, max_position_embeddings=16)
    return _task(hf.BartForConditionalGeneration(config), decoder=True)
