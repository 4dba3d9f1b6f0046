"""Array functions that detect padding and outliers, and fill missing pixels."""
