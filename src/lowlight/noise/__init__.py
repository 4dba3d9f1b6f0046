"""The noise model, its transforms and its estimators."""
