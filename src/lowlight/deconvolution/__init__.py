"""Deconvolution methods, each on one tile."""
