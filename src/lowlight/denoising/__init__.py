"""Denoising methods. Each restores one tile."""
