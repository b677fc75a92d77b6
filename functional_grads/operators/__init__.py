"""Jacobians and curvature as linear operators.

`operator` is what the user holds. Its products come from `products`, which keeps or repeats the
evaluations of the function, and `linearization` multiplies with one evaluation.
"""
