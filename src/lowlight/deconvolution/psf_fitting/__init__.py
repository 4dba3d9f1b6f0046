"""Estimation of a PSF from an image: its spectrum, its point sources and its held-out pixels."""
