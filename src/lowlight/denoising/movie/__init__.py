"""The long-range stage of the default denoiser: a model of a few hundred frames, and its residual."""
