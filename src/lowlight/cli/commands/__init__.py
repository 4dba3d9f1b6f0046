"""The commands. The docstring of each ``run_<command>`` function is its help text."""
