"""An image with its axes, calibration and metadata."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.axes import validate_axes
from lowlight.core.metadata import Metadata
from lowlight.core.types import PixelArray


@dataclass(frozen=True, eq=False, init=False)
class Stack:
    """Pixels with their axes, calibration and metadata.

    Parameters
    ----------
    data : array
        NumPy or dask.
    axes : str
        A letter per dimension: ``Y X`` the plane, ``Z`` depth, ``T`` time, ``C`` channels, ``S`` RGB
        samples. Any other letter is a set of independent images.
    scale : sequence of float, optional
        The step along each axis, in micrometres, seconds or arcseconds; 1 if uncalibrated.
    units : sequence of str, optional
        ``"um"``, ``"s"`` or ``"arcsec"`` for each axis; ``""`` if uncalibrated.
    metadata : dict, optional
        Keys that Lowlight reads and writes:

        - ``"lowlight"``: the version, operation and settings that produced these pixels;
        - ``"channel_names"``: one string per channel;
        - ``"optics"``: any of ``na``, ``immersion_index``, ``sample_index``, ``modality``, and, as lists
          with one entry per channel, ``emission``, ``excitation`` (both in µm) and ``pinhole``;
        - ``"fits_header"``: the header of a FITS image, as text;
        - ``"header_gain"``: the gain that the file states, in e⁻/ADU;
        - ``"axes_source"``: a description of where the axes came from;
        - ``"notes"``: messages for the user, such as that the file holds other images.
    """

    data: PixelArray
    axes: str
    scale: tuple[float, ...]
    units: tuple[str, ...]
    metadata: Metadata

    def __init__(
        self,
        data: ArrayLike,
        axes: str,
        scale: ArrayLike | None = None,
        units: Iterable[str | None] | None = None,
        metadata: Mapping[str, object] | None = None,
    ):
        pixels: Any = data if hasattr(data, "shape") else np.asarray(data)
        axes = validate_axes(axes, tuple(pixels.shape))
        scale = (1.0,) * len(axes) if scale is None else tuple(float(step) for step in np.ravel(scale))
        units = ("",) * len(axes) if units is None else tuple(unit or "" for unit in units)
        if len(scale) != len(axes) or not all(0 < step < math.inf for step in scale):
            raise ValueError(f"scale must be one positive number for each of the axes {axes}, not {scale}")
        if len(units) != len(axes):
            raise ValueError(f"units must be one string for each of the axes {axes}, not {units}")
        vars(self).update(data=pixels, axes=axes, scale=scale, units=units, metadata=dict(metadata or {}))

    def step(self, axis: str) -> float | None:
        """Return the calibrated step along `axis`; None if the axis is absent or uncalibrated."""
        index = self.axes.find(axis)
        if index < 0 or (self.scale[index] == 1 and not self.units[index]):
            return None
        return self.scale[index]


type ImageLike = ArrayLike | Stack
"""An image argument of a public function."""
