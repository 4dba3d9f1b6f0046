"""Detector calibration from dark frames and flat frames."""
