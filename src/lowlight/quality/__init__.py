"""Measures of a restoration's quality that need no ground truth. Each is a function of arrays."""
