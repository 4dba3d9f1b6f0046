"""FITS."""
