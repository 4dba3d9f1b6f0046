"""Bright point sources as a component of their own, which is fitted and not deconvolved."""
