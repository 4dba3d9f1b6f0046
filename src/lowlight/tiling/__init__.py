"""One engine that runs any method over tiles with halos, for NumPy and dask input alike."""
