"""Rows through the narrow point before a widening tail."""

from .route import Narrow

__all__ = ["Narrow"]
