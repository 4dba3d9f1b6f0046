"""The formats of microscope vendors, which are only read."""
