"""Noise estimation from a noisy image and a reference image of the same scene."""
