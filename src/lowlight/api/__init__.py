"""The public functions: validate, sample, choose, then hand over to the tiling engine."""
