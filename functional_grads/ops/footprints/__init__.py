"""Footprints: which window of its input a window of an operation's output needs."""
