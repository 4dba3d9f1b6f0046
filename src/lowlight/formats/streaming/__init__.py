"""Computing an array and writing it one chunk at a time."""
