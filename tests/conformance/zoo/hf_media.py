"""Image and speech models, on a `BatchFeature` with `labels=`."""

from dataclasses import replace

import torch
import transformers as hf

from tests.conformance.zoo.base import BATCH, CLASSES
from tests.conformance.zoo.hf_text import (
    ENCODER,
    SEQ2SEQ,
    TOKENS,
    VOCABULARY,
    own_loss,
    transformers,
)
from tests.support.tasks import Task

PATCHES = {"image_size": 16, "patch_size": 4, "num_labels": CLASSES}


def _task(model, key, signal, labels, **others):
    batch = hf.BatchFeature({key: signal, "labels": labels, **others})
    return Task(model.eval(), (batch,), own_loss, signal, lambda net, x: net(x).logits)


def _images(model, *label_shape):
    labels = torch.randint(CLASSES, (BATCH, *label_shape))
    return _task(model, "pixel_values", torch.randn(BATCH, 3, 16, 16), labels)


@transformers("ViT (transformers)")
def _():
    return _images(hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, **PATCHES)))


@transformers("DINOv2", rounds=True)
def _():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.Dinov2Config(**sizes, **{**PATCHES, "image_size": 24})  # so positions are resized
    return _images(hf.Dinov2ForImageClassification(config))


@transformers("Swin (transformers)")
def _():
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}
    return _images(hf.SwinForImageClassification(hf.SwinConfig(**sizes, **PATCHES)))


@transformers("ConvNeXt V2")
def _():
    config = hf.ConvNextV2Config(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], **PATCHES)
    return _images(hf.ConvNextV2ForImageClassification(config))


@transformers("SegFormer")
def _():
    config = hf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
        num_labels=CLASSES,
    )
    return _images(hf.SegformerForSemanticSegmentation(config), 16, 16)


@transformers("DETR", loops="lists of targets, matched by SciPy", rounds=True)
def _():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    config = hf.DetrConfig(**SEQ2SEQ, backbone_config=backbone, num_queries=4, num_labels=CLASSES)
    x = torch.randn(BATCH, 3, 16, 16)
    targets = [
        {"class_labels": torch.arange(i + 1), "boxes": 0.2 + 0.3 * torch.rand(i + 1, 4)}
        for i in range(BATCH)
    ]
    return Task(
        hf.DetrForObjectDetection(config).eval(),
        (x, targets),
        lambda net, x, targets: net(pixel_values=x, labels=targets).loss,
        x,
        lambda net, x: net(x).pred_boxes,
        in_dims=(None, 0, "items"),
    )


@transformers("Whisper")
def _():
    config = hf.WhisperConfig(
        **TOKENS,
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=6,
        max_target_positions=8,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    labels = torch.randint(3, VOCABULARY, (BATCH, 4))
    prompt = labels.clone()
    labels[1, 2:] = -100
    model = hf.WhisperForConditionalGeneration(config)
    task = _task(model, "input_features", torch.randn(BATCH, 8, 12), labels)
    return replace(task, output=lambda net, x: net(x, decoder_input_ids=prompt.to(x.device)).logits)


def _wav2vec2_config(**options):
    features = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (2, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2Config(**TOKENS, **ENCODER, **features, **positions, **options)


def _speech(model, labels):
    mask = (torch.arange(40) < torch.tensor([40, 32, 32])[:, None]).long()
    return _task(model, "input_values", torch.randn(BATCH, 40), labels, attention_mask=mask)


@transformers("wav2vec2", rounds=True)  # in `weight_norm`, on CUDA
def _():
    config = _wav2vec2_config(num_labels=CLASSES, classifier_proj_size=8)
    return _speech(hf.Wav2Vec2ForSequenceClassification(config), torch.randint(CLASSES, (BATCH,)))


@transformers("wav2vec2 with CTC", rounds=True)
def _():
    labels = torch.randint(3, VOCABULARY, (BATCH, 3))
    labels[1, 2:] = -100
    return _speech(hf.Wav2Vec2ForCTC(_wav2vec2_config()), labels)
