"""Rows through the narrow point before a widening tail."""

from .route import narrow_routes

__all__ = ["narrow_routes"]
