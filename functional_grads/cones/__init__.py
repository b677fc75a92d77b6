"""Cones: gradients of local functions, computed on the windows that they pass through."""

from .coloured import structure_routes
from .pixel_route import cone_routes
