"""Well-known architectures in tiny configurations, called as their users call them."""

from tests.conformance.zoo import from_timm, from_torchvision, hf_media, hf_text
from tests.conformance.zoo.base import ARCHITECTURES, build

__all__ = [
    "ARCHITECTURES",
    "build",
    "from_timm",
    "from_torchvision",
    "hf_media",
    "hf_text",
]
