"""The deconvolution methods of the registry."""
