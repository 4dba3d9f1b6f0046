"""A region of interest from a Shapes layer, which restricts a noise estimate."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from napari.layers import Layer, Shapes

from lowlight.api.inputs import InputImage, get_pixels
from lowlight.core.slices import make_window
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import PixelArray
from lowlight.plugin.layers import convert_world_to_data

# The region is rasterised into a mask in memory. An estimate samples far fewer pixels than this.
_MAX_REGION_PIXELS = 2**26
_FILLED_SHAPE_TYPES = ("rectangle", "ellipse", "polygon")


@dataclass(frozen=True)
class Region:
    """The filled shapes of a Shapes layer, in an image's (Y, X) coordinates. It applies to every plane."""

    name: str
    shape_types: tuple[str, ...]
    outlines: tuple[list[list[float]], ...]

    @classmethod
    def from_shapes(cls, shapes: object, layer: Layer, axes: str) -> Self:
        """Convert the Shapes layer `shapes` to the coordinates of `layer`, whose data have `axes`."""
        if not isinstance(shapes, Shapes):
            raise ValueError(f"region must be a Shapes layer, not {type(shapes).__name__}")
        plane_dims, shape_types, outlines = [axes.index("Y"), axes.index("X")], [], []
        for shape_type, vertices in zip(shapes.shape_type, shapes.data, strict=True):
            if shape_type in _FILLED_SHAPE_TYPES:
                world_points = (shapes.data_to_world(vertex) for vertex in vertices)
                points = (convert_world_to_data(layer, point, shapes.units) for point in world_points)
                outlines.append([point[plane_dims].tolist() for point in points])
                shape_types.append(shape_type)
        if not shape_types:
            raise ValueError(f"Draw a rectangle, an ellipse or a polygon in {shapes.name!r} first.")
        return cls(shapes.name, tuple(shape_types), tuple(outlines))

    def crop_arguments(self, stack: Stack, options: dict[str, Any]) -> tuple[Stack, dict[str, Any]]:
        """Return the arguments of `estimate_noise`, cropped to the shapes and masked outside them."""
        image = InputImage.from_input(stack)
        vertices, plane_shape = np.concatenate(self.outlines), (image.get_size("Y"), image.get_size("X"))
        origin = np.clip(np.ceil(vertices.min(axis=0)), 0, plane_shape).astype(int)
        sizes = np.clip(np.floor(vertices.max(axis=0)) + 1, 0, plane_shape).astype(int) - origin
        if (sizes <= 0).any():
            raise ValueError(f"The shapes in {self.name!r} lie outside the image; draw one over it.")
        if np.prod(sizes) > _MAX_REGION_PIXELS:
            raise ValueError(
                f"The shapes in {self.name!r} span {np.prod(sizes):,} pixels "
                f"(maximum {_MAX_REGION_PIXELS:,}); draw a smaller region."
            )
        outlines = [np.array(outline) - origin for outline in self.outlines]
        outside_mask = Shapes(outlines, shape_type=list(self.shape_types)).to_labels(tuple(sizes)) == 0
        if image.axes.index("Y") > image.axes.index("X"):
            outside_mask = outside_mask.T
        outside_mask = outside_mask[tuple(slice(None) if axis in "YX" else None for axis in image.axes)]
        slice_by_axis = dict(zip("YX", make_window(origin.tolist(), sizes.tolist()), strict=True))

        def crop_array(array: ImageLike, name: str) -> PixelArray:
            image.broadcast_auxiliary_array(array, name)  # Rejects a shape mismatch that cropping could hide.
            pixels = get_pixels(array, name)
            axes = "YX" if pixels.shape == plane_shape else image.axes[-pixels.ndim :]
            return pixels[tuple(slice_by_axis.get(axis, slice(None)) for axis in axes)]

        options = options | {
            key: crop_array(options[key], key)
            for key in ("reference", "mask", "weights")
            if options.get(key) is not None
        }
        if (mask := options.get("mask")) is not None:
            outside_mask = outside_mask | (mask != 0).reshape(
                outside_mask.shape if mask.ndim == 2 else mask.shape
            )
        return replace(stack, data=crop_array(stack, "image")), options | {"mask": outside_mask}
