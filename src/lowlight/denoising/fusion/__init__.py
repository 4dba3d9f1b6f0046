"""Fusion of three patch-filter estimates by a small U-Net."""
