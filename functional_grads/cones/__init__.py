"""Which part of a computation a window depends on: traces, cones and receptive fields."""
