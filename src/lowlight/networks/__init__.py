"""The trained networks and their weights. Inference and the scripts in training/ use the same definitions."""
