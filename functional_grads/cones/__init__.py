"""Cones: gradients of local functions, computed on the windows that they pass through."""

from .pixel_route import cone_routes
from .probed import structure_routes

__all__ = ["cone_routes", "structure_routes"]
