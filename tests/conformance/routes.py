"""The route that each architecture takes in each trial, and how much of it is factored."""

from tests.conformance.zoo import ARCHITECTURES

PER_SAMPLE = ("rows", "norms")
CONES = {
    "LR-ASPP",
    "MobileNetV3, same padding",
    "NFNet",
    "ShuffleNetV2",
    "ViT",
    "ViT (transformers)",
    "ViT, checkpointed",
}
# The most leaves that may need dense rows, in the trials `norms` and `pixel_norms`. Otherwise none.
DENSE_LEAVES = {
    "ALBERT": (0, 1),
    "BEiT": (10, 8),
    "CaiT": (8, 8),
    "ConvNeXt": (2, 2),
    "ConvNeXt V2": (4, 4),
    "DETR": (0, 1),
    "DINOv2": (7, 7),
    "DeBERTa-v2": (1, 2),
    "EVA-02": (8, 6),
    "EfficientNet, train mode": (0, 18),
    "Gemma 2": (9, 9),
    "LeViT": (3, 3),
    "Llama": (5, 6),
    "Llama, checkpointed": (5, 6),
    "Mamba": (5, 5),
    "Mixtral (mixture of experts)": (9, 10),
    "NFNet": (75, 50),
    "PoolFormer": (4, 4),
    "ResNetV2 (BiT)": (9, 9),
    "RoBERTa": (0, 1),
    "Swin": (3, 3),
    "Swin (transformers)": (3, 3),
    "SwinV2": (9, 6),
    "T5": (7, 7),
    "ViT": (3, 3),
    "ViT (transformers)": (2, 2),
    "ViT, checkpointed": (6, 6),
    "VisionTransformer": (2, 2),
    "Whisper": (1, 1),
    "XCiT": (11, 11),
    "wav2vec2": (4, 3),
    "wav2vec2 with CTC": (4, 3),
}


def expected_route(name, trial):
    if trial == "patch":
        return "cone" if name in CONES else "crop"
    if trial == "directions":
        return "forward"
    return "loop" if trial in PER_SAMPLE and ARCHITECTURES[name].loops else "factored"


def most_dense_leaves(name, trial):
    for_samples, for_pixels = DENSE_LEAVES.get(name, (0, 0))
    return {"norms": for_samples, "pixel_norms": for_pixels}[trial]
