"""Iterative solvers of a `Problem`."""
