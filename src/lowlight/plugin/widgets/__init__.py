"""The dock widgets. Numba and matplotlib are imported only on a worker thread, when needed."""
