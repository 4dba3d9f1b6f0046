"""The constants that are part of the primitives' definitions, for the kernels of every backend."""

SEARCH_BLOCK_SHAPE = (9, 16)
"""The unit of a search window's size, in rows and columns. Every backend uses it, so that matches agree."""
GROUP_SIZE = 16
"""The number of patches in a group."""
INDEX_BIT_COUNT = 11
"""Candidates are ranked by their float32 distance with this many low bits replaced by their index."""
BUCKET_SIZE, BUCKET_SKEW = 4, 5
"""A group takes at most `BUCKET_SIZE` candidates of equal ``(column + BUCKET_SKEW * row) % 16``, where the
rows of all blocks are numbered in sequence. The CPU kernel keeps that many per lane, and others follow it."""
DC_POWER = 1e30
"""Added to the power of the DC coefficient so that it is never shrunk, which conserves flux at any offset."""
MIN_VARIANCE_FRACTION = 0.02
"""The lower bound of a group coefficient's variance, relative to that of one patch. The covariance table is
truncated, so with a wide correlation the sum of covariances can be negative."""
MIN_INTENSITY = 1e-6
"""The lower bound of a Richardson-Lucy estimate, in photoelectrons: far below noise, and not denormal."""
