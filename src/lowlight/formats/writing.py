"""The public writer: validate the arguments, and call the writer of the output format."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from lowlight.core.atomic_write import validate_not_input, validate_output_path
from lowlight.core.axes import get_default_axes
from lowlight.core.containers import find_container
from lowlight.core.dask_source import get_input_paths, is_dask_array
from lowlight.core.diagnostics import emit_warnings
from lowlight.core.paths import PathLike, parse_path
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.provenance import create_record
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import PixelArray
from lowlight.formats.registry import get_output_format
from lowlight.formats.write_request import CollectionRequest, WriteRequest


def validate_image_output(
    path: PathLike, overwrite: bool = False, input_paths: Iterable[PathLike] = ()
) -> None:
    """Raise the error that `write` would raise for `path`, before the image is computed.

    Parameters
    ----------
    path : path
        The output. Its suffix must be one of `WRITE_SUFFIXES`.
    overwrite : bool
        Whether an existing output may be replaced.
    input_paths : iterable of path
        Files and Zarr directories that must not be modified, whatever `overwrite` is.
    """
    output_path = parse_path(path)
    is_directory = get_output_format(output_path).is_image_directory is not None
    validate_output_path(output_path, overwrite, input_paths, is_directory)


def write(
    path: PathLike,
    stack: ImageLike,
    dtype: DTypeLike | None = None,
    *,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> None:
    """Stream an image to a file, which appears only when it is complete.

    Parameters
    ----------
    path : path
        Its suffix selects the format: ``.ome.tif``, ``.tif`` (ImageJ), ``.ome.zarr`` or ``.fits``.
    stack : Stack or array
        Each chunk of a dask array is computed once, on the current scheduler or cluster.
    dtype : dtype, optional
        An integer type rounds and never rescales; a `LowlightWarning` counts the pixels that were clipped.
    overwrite : bool
        Whether to replace an existing file. A file that the image was read from is never replaced.
    progress : callable, optional
        Called on this thread with the completed fraction, from 0 to 1. Raise from it to cancel.

    Notes
    -----
    An interrupted OME-Zarr resumes when the same image is written to the same path again.
    """
    write_all(path, [stack], dtype, overwrite=overwrite, progress=progress)


def write_all(
    path: PathLike,
    stacks: Iterable[ImageLike],
    dtype: DTypeLike | None = None,
    *,
    count: int | None = None,
    overwrite: bool = False,
    input_paths: Iterable[PathLike] = (),
    progress: ProgressCallback | None = None,
) -> None:
    """Stream several images to one file, one at a time. The file appears only when all are complete.

    Parameters
    ----------
    path : path
        A TIFF becomes a multi-series OME-TIFF. An OME-Zarr becomes a plate if every image has its own
        ``metadata["well"]``, and otherwise a collection. A single image gives the same file as `write`.
    stacks : iterable of Stack or array
        They may differ in shape, axes and dtype. Each is released before the next is requested.
    dtype, overwrite, progress
        As for `write`.
    count : int, optional
        The number of images. It is required if `stacks` has no length.
    input_paths : iterable of path
        Files that must not be replaced, besides those that the images were read from.
    """
    if isinstance(stacks, Stack) or hasattr(stacks, "shape"):
        raise ValueError("stacks must be a list or an iterator of images, not one image; use write")
    if count is None and isinstance(stacks, Sized):
        count = len(stacks)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"count must be the number of images in stacks, at least 1, not {count!r}")
    output_path, output_dtype = parse_path(path), None if dtype is None else _validate_dtype(dtype)
    validate_image_output(output_path, overwrite, input_paths)
    requests = _create_requests(
        output_path, iter(stacks), count, output_dtype, overwrite, progress or ignore_progress
    )
    output_format = get_output_format(output_path)
    if count == 1:
        (request,) = requests
        messages = output_format.load_writer()(request)
    else:
        collection = CollectionRequest(output_path, count, overwrite, requests)
        messages = output_format.load_collection_writer()(collection)
    emit_warnings(list(dict.fromkeys(messages)))


def _create_requests(
    path: Path,
    images: Iterator[ImageLike],
    count: int,
    dtype: np.dtype | None,
    overwrite: bool,
    report_progress: ProgressCallback,
) -> Iterator[WriteRequest]:
    """Yield one request per image. No reference to an image is kept while the next one is computed."""
    validated_paths: set[str] = set()

    def create_request(index: int) -> WriteRequest:
        try:
            image = next(images)
        except StopIteration:
            raise ValueError(f"count is {count}, but stacks has only {index} images") from None
        stack = _validate_stack(image)
        output_dtype = _get_default_dtype(stack.data) if dtype is None else dtype
        input_paths = get_input_paths(stack.data)
        new_paths = {*map(str, stack.metadata.get("files", ())), *map(str, input_paths)} - validated_paths
        validate_not_input(path, new_paths)
        validated_paths.update(new_paths)
        if not stack.metadata.get("lowlight"):
            stack.metadata["lowlight"] = create_record("write", {"dtype": output_dtype.name})
        return WriteRequest(
            path,
            stack,
            output_dtype,
            overwrite,
            input_paths,
            lambda done: report_progress((index + done) / count),
        )

    yield from map(create_request, range(count))
    if next(images, None) is not None:
        raise ValueError(f"count is {count}, but stacks has more images")


def _validate_stack(image: ImageLike) -> Stack:
    """Return `image` as a new Stack, with its own copy of the metadata."""
    if hasattr(image, "to_stack"):  # a PSFField
        image = image.to_stack()
    elif container := find_container(image):
        image = container.to_stack()
    data = image.data if isinstance(image, Stack) else image
    is_array = hasattr(data, "shape") and isinstance(getattr(data, "dtype", None), np.dtype)
    pixels = cast(PixelArray, data) if is_array else np.asarray(data)
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"stack must be a Stack or an array of real numbers, not of {pixels.dtype}")
    if not all(size > 0 for size in pixels.shape):
        raise ValueError(f"stack must have a known shape that is not empty, not {pixels.shape}")
    if isinstance(image, Stack):
        return Stack(pixels, image.axes, image.scale, image.units, image.metadata)
    return Stack(pixels, get_default_axes(pixels.shape))


def _get_default_dtype(pixels: PixelArray) -> np.dtype:
    """Return the dtype of `pixels` in native byte order, or a float if masked pixels need NaN."""
    if is_dask_array(pixels):
        from dask.array.utils import meta_from_array

        is_masked = np.ma.isMaskedArray(meta_from_array(pixels))
    else:
        is_masked = np.ma.is_masked(pixels)
    return np.dtype((np.result_type(pixels.dtype, np.float32) if is_masked else pixels.dtype).name)


def _validate_dtype(dtype: DTypeLike) -> np.dtype:
    with suppress(TypeError, ValueError, SyntaxError):
        parsed_dtype = np.dtype(dtype)
        if parsed_dtype.kind in "uif" and parsed_dtype.itemsize <= 8:
            return np.dtype(str(parsed_dtype.name))
    raise ValueError(
        f"dtype must be a type of integers or floats, such as 'uint16' or 'float32', not {dtype!r}"
    )
