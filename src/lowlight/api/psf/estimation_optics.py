"""Microscope models at a fitted or varying depth in the sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowlight.api.psf.metadata import ModelParameter, model, resolve_image
from lowlight.api.psf.microscopes import parse_wavelength
from lowlight.api.psf.origin import describe_psf
from lowlight.api.psf.preparation import prepare
from lowlight.core.stack import ImageLike
from lowlight.core.types import Float32Array, Float64Array
from lowlight.core.validation import validate_positive
from lowlight.optics.psf_field import PSFField
lazy from lowlight.deconvolution.psf_fitting.aberration import UNIT_WAVEFRONT_ERROR

# The index that is assumed for a sample with spherical aberration: water, or glycerol under a water lens.
_WATER_INDEX, _GLYCEROL_INDEX = 1.335, 1.45
_MIN_INDEX_MISMATCH = 0.02
_MAX_DEPTH = 500.0  # in µm, the limit of the models
_MAX_FIELD_KERNEL_SHAPE = (33, 65, 65)
# The wavefront changes by about this many wavelengths RMS between the nodes of a field.
_NODE_WAVEFRONT_STEP, _MAX_NODE_COUNT = 0.07, 12
# A PSF varies with depth if the wavefront changes by this much across the stack. Below it, the far haze that
# a field's small kernels omit matters more than the variation.
_MIN_FIELD_WAVEFRONT_RANGE = 0.4


@dataclass(frozen=True, eq=False)
class VolumeModel:
    """A microscope's 3-D PSF as a function of its aberrations.

    An aberration is a dict with the ``depth`` in µm, the ``sample_index``, and the two terms of
    ``astigmatism`` in µm RMS. A negative depth mirrors the PSF: Z then runs towards the coverslip.
    """

    description: Mapping[str, Any]
    """The name and arguments of the model."""
    compute_kernel: Callable[[Mapping[str, Any]], Float32Array]
    """Returns the ZYX kernel, on the image's grid, for a description."""

    @property
    def wavelength(self) -> float:
        """In µm."""
        return parse_wavelength(
            self.description.get("emission") or self.description["excitation"], "emission"
        )

    @property
    def has_index_mismatch(self) -> bool:
        immersion_index = self.description["immersion_index"]
        return bool(
            abs(self.description.get("sample_index", immersion_index) - immersion_index)
            >= _MIN_INDEX_MISMATCH
        )

    @property
    def sample_index(self) -> float:
        """The stated index if it differs from the immersion's, or else the most likely one that does."""
        if self.has_index_mismatch:
            return float(self.description["sample_index"])
        return (
            _GLYCEROL_INDEX
            if abs(self.description["immersion_index"] - _WATER_INDEX) < 0.05
            else _WATER_INDEX
        )

    @property
    def astigmatic_shift(self) -> float:
        """The distance in planes from the focus to a line focus, for one unit of astigmatism."""
        na, index = self.description["na"], self.description["immersion_index"]
        marginal_path = math.sqrt(6) * UNIT_WAVEFRONT_ERROR * self.wavelength
        return float(marginal_path / (index - math.sqrt(index**2 - na**2)) / self.description["z_step"])

    def create_trial_kernel(self, amounts: Float64Array, shape: Sequence[int]) -> Float32Array:
        """Return the ZYX kernel of `shape` for `create_aberration(amounts)`."""
        return self.create_kernel(self.create_aberration(amounts), shape)

    def compute_wavefront_rate(self) -> float:
        """Return the RMS wavefront error at best focus, in wavelengths per µm of depth."""
        aperture = min(self.description["na"], self.sample_index)
        squared_sines = aperture**2 * (np.arange(64) + 0.5) / 64
        defocus = np.stack(
            [np.ones(64), np.sqrt(self.description["immersion_index"] ** 2 - squared_sines)], axis=1
        )
        path = np.sqrt(self.sample_index**2 - squared_sines)
        return float(np.std(path - defocus @ np.linalg.lstsq(defocus, path)[0]) / self.wavelength)

    def create_aberration(self, amounts: Float64Array) -> dict[str, Any]:
        """Return the model's aberration plus `amounts`: spherical and two astigmatisms, in fit units."""
        depth = self.description.get("depth", 0.0) * self.has_index_mismatch
        depth += amounts[0] * UNIT_WAVEFRONT_ERROR / max(self.compute_wavefront_rate(), 1e-6)
        astigmatism = (
            self.description.get("astigmatism", 0) + amounts[1:] * UNIT_WAVEFRONT_ERROR * self.wavelength
        )
        return {
            "depth": round(float(np.clip(depth, -_MAX_DEPTH, _MAX_DEPTH)), 2),
            "sample_index": self.sample_index,
            "astigmatism": astigmatism.round(4).tolist(),
        }

    def create_kernel(
        self, aberration: Mapping[str, Any], shape: Sequence[int] | None = None
    ) -> Float32Array:
        """Return the ZYX kernel with `aberration`, of `shape` or else of the model's own shape."""
        sign = -1 if math.copysign(1, aberration["depth"]) < 0 else 1
        overrides = {
            "depth": abs(aberration["depth"]),
            "sample_index": aberration["sample_index"],
            "astigmatism": [sign * term for term in aberration["astigmatism"]],  # mirroring negates it
        }
        kernel = self.compute_kernel(
            {**self.description, **overrides, **({"shape": list(shape)} if shape else {})}
        )
        if sign < 0 and len(kernel) % 2 == 0:  # index size // 2 must stay the centre
            kernel = np.pad(kernel, [(0, 1), (0, 0), (0, 0)])
        return np.ascontiguousarray(kernel[::sign])

    def varies_with_depth(self, plane_count: int) -> bool:
        """Return whether the stated index mismatch changes the PSF much across `plane_count` planes."""
        wavefront_range = self.compute_wavefront_rate() * self._get_depth_step() * plane_count
        return self.has_index_mismatch and wavefront_range > _MIN_FIELD_WAVEFRONT_RANGE

    def create_field(
        self, aberration: Mapping[str, Any], plane: float, plane_count: int, shape: Sequence[int]
    ) -> PSFField:
        """Return the PSFs of `plane_count` planes, if `aberration` is that at the Z coordinate `plane`."""
        wavefront_range = self.compute_wavefront_rate() * self._get_depth_step() * plane_count
        node_count = min(math.ceil(wavefront_range / _NODE_WAVEFRONT_STEP) + 1, _MAX_NODE_COUNT, plane_count)
        nodes, sign = np.linspace(0, plane_count - 1, node_count), math.copysign(1, aberration["depth"])
        depths = np.clip(
            abs(aberration["depth"]) + sign * (nodes - plane) * self._get_depth_step(), 0, _MAX_DEPTH
        )
        sizes = np.minimum(shape, _MAX_FIELD_KERNEL_SHAPE).tolist()
        kernels = [
            self.create_kernel({**aberration, "depth": sign * float(depth)}, sizes) for depth in depths
        ]
        return PSFField(np.array(kernels)[:, None, None], [nodes, [0], [0]])

    def _get_depth_step(self) -> float:
        """Return the paraxial distance in the sample between the planes, in µm."""
        return float(self.description["z_step"] * self.sample_index / self.description["immersion_index"])


def compute_depth_field(
    name: str, image: ImageLike, axes: str | None = None, *, depth: float = 0.0, channel: int = 0,
    **parameters: ModelParameter | None,
) -> PSFField:  # fmt: skip
    """Compute a microscope's PSF at every depth of a volume, for a sample that does not match the immersion.

    Parameters
    ----------
    name : str
        A microscope model, or "auto" for the modality in the metadata.
    image : Stack or array
        A volume whose Z runs away from the coverslip. Its metadata provide the missing parameters.
    axes : str, optional
        Overrides the image's axes.
    depth : float
        The distance of the first plane from the coverslip, in µm.
    channel : int
        The index of the channel whose wavelengths are used.
    **parameters
        Those of the model. `sample_index` is required, unless the metadata state it.
    """
    depth, input_image = validate_positive(depth, "depth", allow_zero=True), resolve_image(image, axes)
    if channel not in range(input_image.channel_count):
        raise ValueError(f"channel must be from 0 to {input_image.channel_count - 1}, not {channel!r}")
    stack = model(name, input_image, None, depth=depth, **parameters)
    description, plane_count = describe_psf(stack, channel), input_image.get_size("Z")
    if plane_count == 1:
        raise ValueError(f"image must be a volume, but its axes {input_image.axes} have no Z longer than 1")
    volume_model = VolumeModel(
        description,
        lambda settings: prepare(model(image=input_image, **settings), input_image, channel=channel)[0],
    )
    if not volume_model.has_index_mismatch:
        raise ValueError(
            f"sample_index must differ from immersion_index {description['immersion_index']} for the psf to "
            f"vary with depth, but is {description.get('sample_index')}"
        )
    return volume_model.create_field(
        volume_model.create_aberration(np.zeros(3)), 0, plane_count, stack.data.shape[-3:]
    )
