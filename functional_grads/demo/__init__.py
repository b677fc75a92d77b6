"""Five problems on small built-in models. `problems.py` is the file to read."""

from .report import main
