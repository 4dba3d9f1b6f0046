"""OME-XML, which OME-TIFF and collections of OME-Zarr images both contain."""
