"""Rows through the narrow point before a widening tail."""

from .recombined import narrow_routes
