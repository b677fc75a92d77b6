"""Normalisation, recurrent, attention and other layers of `torch.nn`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from tests.models.awkward.base import awkward, lengths, padding, tokens


def normalised(m, x):
    h = m.a(x).mT
    return m.b(m.norm(h.unflatten(2, m.grid)).flatten(2).mT)


for label, layer, grid in [
    ("1d", nn.BatchNorm1d, (6,)),
    ("2d", nn.BatchNorm2d, (2, 3)),
    ("3d", nn.BatchNorm3d, (1, 2, 3)),
    ("sync", nn.SyncBatchNorm, (2, 3)),
]:
    parts = {"norm": partial(layer, 4), "grid": partial(tuple, grid)}
    awkward(f"batch_norm_{label}_eval", setup=nn.Module.eval, **parts)(normalised)

for mode, setup in [("train", None), ("eval", nn.Module.eval)]:
    norm = partial(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True)
    awkward(f"instance_norm_{mode}", setup=setup, norm=norm, grid=lambda: (2, 3))(normalised)


@awkward(group=lambda: nn.GroupNorm(2, 6), layer=lambda: nn.LayerNorm(4), rms=lambda: nn.RMSNorm(4))
def other_norms(m, x):
    return m.rms(m.b(m.layer(F.local_response_norm(m.group(m.a(x)), 2))))


@awkward()
def standardised_weight(m, x):
    weight = F.batch_norm(m.a.weight[None], None, None, training=True)[0]
    return F.linear(x, weight)


def recurrent(m, x):
    output, state = m.rnn(m.a(x))
    last = torch.cat(state, -1) if isinstance(state, tuple) else state
    return torch.cat([output.flatten(1), last.transpose(0, 1).flatten(1)], 1)


DEEP = {"num_layers": 2, "bidirectional": True}
for label, layer in {
    "lstm": nn.LSTM,
    "lstm_deep": partial(nn.LSTM, **DEEP),
    "lstm_deep_projected": partial(nn.LSTM, **DEEP, proj_size=2),
    "lstm_no_bias": partial(nn.LSTM, bias=False),
    "gru": nn.GRU,
    "gru_deep": partial(nn.GRU, **DEEP),
    "rnn_tanh_deep": partial(nn.RNN, **DEEP),
    "rnn_relu": partial(nn.RNN, nonlinearity="relu", bias=False),
}.items():
    awkward(label, rnn=partial(layer, 4, 3, batch_first=True))(recurrent)


@awkward(rnn=lambda: nn.GRU(4, 4))
def time_major_with_learned_state(m, x):
    return m.rnn(x.transpose(0, 1), m.w.repeat(1, len(x), 1))[0].transpose(0, 1)


@awkward(rnn=lambda: nn.LSTM(4, 4, bidirectional=True))
def lstm_over_pieces_with_learned_state(m, x):
    pieces = m.a(x).view(-1, 3, 4).transpose(0, 1)
    start = m.w.repeat(2, pieces.shape[1], 1)
    output, (_, c) = m.rnn(pieces, (start, start.sin()))
    return (
        (output.clone().mul_(2) + c.transpose(0, 1).flatten(1)).transpose(0, 1).reshape(len(x), -1)
    )


@awkward(rnn=lambda: nn.LSTM(4, 3))
def unbatched_sequences(m, x):
    return torch.stack([m.rnn(sequence)[0] for sequence in x])


@awkward(lstm=lambda: nn.LSTMCell(4, 3), gru=lambda: nn.GRUCell(3, 3), rnn=lambda: nn.RNNCell(3, 3))
def cells(m, x):
    state = h = g = None
    for step in x.unbind(1):
        state = m.lstm(step, state)
        h = m.gru(state[0], h)
        g = m.rnn(h, g)
    return g


@awkward(loops=True, rnn=lambda: nn.LSTM(4, 3, bidirectional=True))
def packed_sequences(m, x):
    packed = rnn.pack_padded_sequence(m.a(x), lengths(x).cpu(), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.rnn(packed)[0], True, total_length=6)[0]


def self_attention(m, x):
    h = m.a(x)
    return m.attention(h, h, h, key_padding_mask=padding(x), need_weights=False)[0]


heads = partial(nn.MultiheadAttention, 4, 2, batch_first=True)
awkward("attention", attention=heads)(self_attention)
awkward("attention_eval", setup=nn.Module.eval, attention=heads)(self_attention)


@awkward(attention=lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=2, add_bias_kv=True))
def cross_attention_with_weights(m, x):
    h = x.transpose(0, 1)
    output, weights = m.attention(m.a(h), h[..., :3], h[..., :2])
    return torch.cat([output.transpose(0, 1), weights], -1)


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)


@awkward(setup=nn.Module.eval, encoder=_encoder)
def transformer_encoder_eval(m, x):
    return m.encoder(x, src_key_padding_mask=padding(x))


@awkward(net=lambda: nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True))
def transformer(m, x):
    causal = m.net.generate_square_subsequent_mask(6, x.device, x.dtype)
    masks = {"src_key_padding_mask": padding(x), "memory_key_padding_mask": padding(x)}
    return m.net(x, m.a(x), tgt_mask=causal, **masks)


def _heads(h):
    return h.unflatten(-1, (2, 2)).transpose(1, 2)


@awkward()
def causal_grouped_attention(m, x):
    q, k, v = _heads(m.a(x)), _heads(m.b(x))[:, :1], _heads(x)[:, :1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)


@awkward()
def attention_with_fully_masked_rows(m, x):
    keep = ~padding(x)
    mask = keep[:, None, :, None] & keep[:, None, None, :]
    return F.scaled_dot_product_attention(_heads(m.a(x)), _heads(m.b(x)), _heads(x), mask)


@awkward(bias=lambda: nn.Parameter(torch.randn(2, 6, 6)))
def attention_with_learned_bias(m, x):
    q = _heads(m.a(x))
    return F.scaled_dot_product_attention(query=q, key=q, value=_heads(x), attn_mask=m.bias)


def embedded(m, x):
    return m.a(m.embedding(tokens(x)) + x)


for label, options in {
    "padding_idx": {"padding_idx": 0},
    "sparse": {"sparse": True},
    "max_norm": {"max_norm": 1.5},
    "scaled_by_frequency": {"scale_grad_by_freq": True},
}.items():
    awkward(f"embedding_{label}", embedding=partial(nn.Embedding, 5, 4, **options))(embedded)


@awkward(embedding=lambda: nn.Embedding(5, 4, max_norm=1.5))
def embedding_max_norm_tied(m, x):
    return F.linear(m.embedding(tokens(x)) + x, m.embedding.weight)


def bagged(m, x):
    return m.a(m.bag(tokens(x)) + x[:, 0])


for label, options in {
    "mean": {"padding_idx": 0},
    "max": {"mode": "max", "padding_idx": 1},
    "sparse_sum": {"mode": "sum", "sparse": True, "max_norm": 1.5},
}.items():
    awkward(f"embedding_bag_{label}", bag=partial(nn.EmbeddingBag, 5, 4, **options))(bagged)


@awkward(bag=lambda: nn.EmbeddingBag(5, 4, mode="sum"))
def embedding_bag_with_offsets(m, x):
    offsets = torch.arange(0, 6 * len(x), 3, device=x.device)
    bags = m.bag(tokens(x).flatten(), offsets, per_sample_weights=m.a(x)[..., 0].flatten())
    return bags.view(len(x), -1)


@awkward(conv=lambda: nn.Conv2d(1, 2, 3, padding=1, padding_mode="circular"))
def grid_sample(m, x):
    return F.grid_sample(
        m.conv(x[:, None]), m.a(x).tanh().unflatten(-1, (2, 2)), align_corners=True
    )


@awkward(conv=lambda: nn.Conv2d(1, 2, 3, padding=1))
def channels_last(m, x):
    h = m.conv(x[:, None].contiguous(memory_format=torch.channels_last))
    return (
        h.to(memory_format=torch.channels_last).relu().contiguous(memory_format=torch.channels_last)
    )


@awkward(bilinear=lambda: nn.Bilinear(4, 4, 3), prelu=lambda: nn.PReLU(6))
def bilinear_and_prelu(m, x):
    return m.prelu(m.bilinear(m.a(x), x))


@awkward(setup=nn.Module.eval, rrelu=nn.RReLU, dropout=nn.Dropout, alpha=nn.AlphaDropout)
def random_layers_in_eval_mode(m, x):
    return m.alpha(m.dropout(m.rrelu(m.a(x))))


@awkward(adjacency=lambda: torch.eye(6).roll(1, 0).to_sparse())
def sparse_adjacency(m, x):
    return torch.stack([torch.sparse.mm(m.adjacency.to(x.device), h) for h in m.a(x)])


@awkward(bag=lambda: nn.EmbeddingBag(5, 4, include_last_offset=True, padding_idx=1))
def embedding_bags_that_are_ragged_or_empty(m, x):
    bounds = (torch.stack([0 * n, n - 3, n - 3, n, 0 * n + 6]) for n in lengths(x))
    return m.a(
        torch.stack([m.bag(ids, own) for ids, own in zip(tokens(x), bounds, strict=True)])
        + x[:, :4]
    )
