"""Point spread functions: models, point source measurement and preprocessing."""
