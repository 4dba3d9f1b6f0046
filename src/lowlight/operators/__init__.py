"""Linear operators and filters, computed by a backend."""

from lowlight.backends import ConvolutionOperator, LinearOperator

__all__ = ["ConvolutionOperator", "LinearOperator"]
