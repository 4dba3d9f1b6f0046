"""Selection of a method's parameters from a sample of the image."""
