"""Factors: a known use of a weight runs with the weight detached, and its output is tapped."""
