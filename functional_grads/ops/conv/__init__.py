"""Convolutions in one, two and three dimensions, transposed ones too."""

from .operation import CONV
from .step import Convolution

__all__ = ["CONV", "Convolution"]
