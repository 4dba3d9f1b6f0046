"""Noise estimators that need no reference image."""
