"""Reading and writing image files. `registry` lists the formats and describes how to add one."""

from lowlight.formats.image_entry import ImageInfo
from lowlight.formats.paths import list_images
from lowlight.formats.reading import contents, list_input_files, read, read_all, read_levels
from lowlight.formats.registry import READ_SUFFIXES, WRITE_SUFFIXES, get_image_suffix, is_url
from lowlight.formats.variance_reading import read_variance
from lowlight.formats.writing import validate_image_output, write, write_all

__all__ = [
    "READ_SUFFIXES",
    "WRITE_SUFFIXES",
    "ImageInfo",
    "contents",
    "get_image_suffix",
    "is_url",
    "list_images",
    "list_input_files",
    "read",
    "read_all",
    "read_levels",
    "read_variance",
    "validate_image_output",
    "write",
    "write_all",
]
