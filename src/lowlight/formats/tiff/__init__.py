"""TIFF: plain, ImageJ, OME, Micro-Manager and LSM."""
