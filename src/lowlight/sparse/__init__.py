"""Sparse coding: orthogonal matching pursuit, K-SVD, and dictionaries of patches."""
