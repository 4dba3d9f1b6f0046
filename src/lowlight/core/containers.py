"""Images in the types of astropy and xarray: what they hold, and how a result gets their type back.

Neither library is imported: an instance can exist only if the caller has imported it.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowlight.core.axes import get_default_axes
from lowlight.core.dask_source import is_dask_array
from lowlight.core.provenance import Record, encode_json
from lowlight.core.stack import Stack
from lowlight.core.types import PixelArray

# The unit of the result of each operation that does not keep the input's.
_RESULT_UNITS = {"simulate": "adu", "anscombe": "", "inverse_anscombe": "adu"}
# Cards that describe the stored pixels of the input, and would corrupt or misdescribe the result.
_STALE_CARDS = ("BZERO", "BSCALE", "BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")
_AXIS_NAMES = {
    "X": ("x", "col", "column"),
    "Y": ("y", "row"),
    "Z": ("z", "depth", "plane", "pln"),
    "T": ("t", "time", "frame"),
    "C": ("c", "ch", "channel", "band"),
    "S": ("s", "rgb", "rgba"),
}
# The unit of `Stack` for each unit of a coordinate, and the factor to it.
_COORDINATE_UNITS = {
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), ("um", 1.0)),
    **dict.fromkeys(("s", "second", "seconds"), ("s", 1.0)),
    "nm": ("um", 1e-3),
    "mm": ("um", 1e3),
    "ms": ("s", 1e-3),
    "arcsec": ("arcsec", 1.0),
}


@dataclass(frozen=True, eq=False)
class Container:
    """An adapter for one third-party image type."""

    image: Any

    def get_data(self) -> object:
        """Return the pixels, as a masked array if the image has a mask."""
        raise NotImplementedError

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        """Return `result` in the image's type. `std` becomes its uncertainty, if the type has one."""
        raise NotImplementedError

    def get_axes(self) -> str | None:
        """Return a letter per dimension, or None if the type does not name its dimensions."""
        return None

    def get_steps(self) -> list[tuple[float, str]] | None:
        """Return each dimension's step and its unit, as `Stack` has them."""
        return None

    def get_header(self) -> Mapping[str, object]:
        """Return the image's keywords."""
        return {}

    def get_variance(self) -> object:
        """Return each pixel's variance in the image's units squared, or None."""
        return None

    def get_fits_header(self) -> str | None:
        """Return the image's keywords, unit and WCS as the text of a FITS header, if its type has one."""
        return None

    def to_stack(self) -> Stack:
        """Return the image as a Stack, for writing. The uncertainty is not part of it."""
        data: Any = self.get_data()
        metadata: dict[str, object] = {}
        if fits_header := self.get_fits_header():
            metadata["fits_header"] = fits_header
        keywords = self.get_header()
        with suppress(ValueError):
            record = json.loads(str(keywords.get("LOWLIGHT") or keywords.get("lowlight")))
            metadata |= {"lowlight": record} if isinstance(record, dict) else {}
        scale, units = zip(*(self.get_steps() or [(1.0, "")] * data.ndim), strict=True)
        return Stack(data, self.get_axes() or get_default_axes(data.shape), scale, units, metadata)

    def convert_auxiliary(self, array: object, name: str, power: int) -> object:
        """Return the per-pixel argument `name` in the image's unit to this `power`, and its dimensions."""
        unit = getattr(self.image, "unit", None)
        if not power or unit is None or getattr(array, "unit", None) is None:
            return array
        try:
            factor = array.unit.to(unit**power)  # type: ignore[attr-defined]
        except ValueError as error:
            raise ValueError(f"{name} must be in a unit that converts to {unit**power}: {error}") from None
        return factor * np.asanyarray(unwrap_data(array))


class _QuantityContainer(Container):
    def get_data(self) -> object:
        return self.image.value

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        unit = _RESULT_UNITS.get(record["operation"], self.image.unit)
        return sys.modules["astropy.units"].Quantity(result, unit, copy=None)


class _MaskedContainer(Container):
    def get_data(self) -> object:
        return _attach_mask(unwrap_data(self.image.unmasked), self.image.mask)

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        inner = find_container(self.image.unmasked)
        data = inner.wrap_result(result, record) if inner else result
        return sys.modules["astropy.utils.masked"].Masked(data, mask=np.isnan(result))


class _NDDataContainer(Container):
    def get_data(self) -> object:
        return _attach_mask(self.image.data, self.image.mask)

    def get_header(self) -> Mapping[str, object]:
        return dict(self.image.meta or {})

    def get_fits_header(self) -> str | None:
        if not hasattr(self.image, "to_hdu"):
            return None
        return _format_header(self.image.to_hdu(hdu_mask=None, hdu_uncertainty=None)[0].header)

    def get_variance(self) -> object:
        uncertainty = self.image.uncertainty
        if not hasattr(uncertainty, "_convert_to_variance") or uncertainty.uncertainty_type == "unknown":
            return None
        with np.errstate(divide="ignore"):
            variance = uncertainty.represent_as(sys.modules["astropy.nddata"].VarianceUncertainty)
        has_unit = self.image.unit is not None and variance.unit is not None
        return variance.array * (variance.unit.to(self.image.unit**2) if has_unit else 1)

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        image, uncertainty = self.image, None
        unit = None if image.unit is None else _RESULT_UNITS.get(record["operation"], image.unit)
        if std is not None:
            uncertainty = sys.modules["astropy.nddata"].StdDevUncertainty(std, unit=unit, copy=False)
            if self.get_variance() is not None:
                with np.errstate(divide="ignore"):
                    uncertainty = uncertainty.represent_as(type(image.uncertainty))
        flags = {"flags": image.flags} if getattr(image, "flags", None) is not None else {}
        return type(image)(
            result,
            uncertainty=uncertainty,
            mask=None if image.mask is None else np.isnan(result),
            wcs=image.wcs,
            meta=_update_header(image.meta, record),
            unit=unit,
            **flags,
        )


class _HduContainer(Container):
    def get_data(self) -> object:
        if self.image.data is None:
            raise ValueError(f"the HDU {self.image.name!r} holds no image; pass an extension that does")
        return self.image.data

    def get_header(self) -> Mapping[str, object]:
        return dict(self.image.header)

    def get_fits_header(self) -> str:
        return _format_header(self.image.header)

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        header = _update_header(self.image.header, record)
        if hasattr(self.image, "compression_type"):  # the default compression of floats is lossy
            return type(self.image)(result, header, compression_type="GZIP_2", quantize_level=0)
        return type(self.image)(result, header)


class _DataArrayContainer(Container):
    def get_data(self) -> object:
        return unwrap_data(self.image.data)

    def get_header(self) -> Mapping[str, object]:
        return dict(self.image.attrs)

    def get_axes(self) -> str | None:
        letters = {name: letter for letter, names in _AXIS_NAMES.items() for name in names}
        axes = [letters.get(str(dim).lower(), "") for dim in self.image.dims]
        axes = [letter if axes.index(letter) == index else "" for index, letter in enumerate(axes)]
        absent_letters = [letter for letter in "YX" if letter not in axes]
        if not any(axes) or axes.count("") < len(absent_letters):
            return None
        unnamed_letters = get_default_axes((1,) * (axes.count("") - len(absent_letters) + 2))[:-2]
        remaining_letters = iter([*unnamed_letters, *absent_letters])
        return "".join(letter or next(remaining_letters) for letter in axes)

    def get_steps(self) -> list[tuple[float, str]]:
        steps = []
        for dim in self.image.dims:
            step, unit = 1.0, ""
            if dim in self.image.coords and (coordinate := self.image.coords[dim]).dtype.kind in "iuf":
                differences = np.abs(np.diff(coordinate.values.astype(float)))
                name, factor = _COORDINATE_UNITS.get(str(coordinate.attrs.get("units")), ("", 1.0))
                if (
                    name
                    and differences.size
                    and differences[0] > 0
                    and np.allclose(differences, differences[0], 1e-3, 0)
                ):
                    step, unit = float(differences.mean()) * factor, name
            steps.append((step, unit))
        return steps

    def convert_auxiliary(self, array: object, name: str, power: int) -> object:
        if isinstance(array, type(self.image)) and set(array.dims) <= set(self.image.dims):
            absent_dims = [dim for dim in self.image.dims if dim not in array.dims]
            return array.expand_dims(absent_dims).transpose(*self.image.dims)
        return array

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> object:
        wrapped = self.image.copy(deep=False, data=result)
        wrapped.encoding = {}  # it would store the result in the input's dtype
        wrapped.attrs = self.image.attrs | {"lowlight": encode_json(record)}
        if record["operation"] in _RESULT_UNITS:
            wrapped.attrs.pop("units", None)
        return wrapped


# A masked Quantity is both of the first two.
_CONTAINER_CLASSES: tuple[tuple[str, str, type[Container]], ...] = (
    ("astropy.utils.masked", "Masked", _MaskedContainer),
    ("astropy.units", "Quantity", _QuantityContainer),
    ("astropy.nddata", "NDData", _NDDataContainer),
    ("astropy.io.fits", "PrimaryHDU", _HduContainer),
    ("astropy.io.fits", "ImageHDU", _HduContainer),
    ("astropy.io.fits", "CompImageHDU", _HduContainer),
    ("xarray", "DataArray", _DataArrayContainer),
)


def find_container(image: object) -> Container | None:
    """Return the adapter for the type of `image`, or None if it is a plain array."""
    if isinstance(image, getattr(sys.modules.get("astropy.io.fits"), "HDUList", ())):
        raise ValueError("an HDUList is not one image; pass one of its HDUs, such as hdus['SCI']")
    for module_name, class_name, container_class in _CONTAINER_CLASSES:
        if isinstance(image, getattr(sys.modules.get(module_name), class_name, ())):
            return container_class(image)
    return None


def unwrap_data(image: object) -> object:
    """Return the pixels of a container, with its mask, or else `image` itself."""
    return container.get_data() if (container := find_container(image)) else image


def _attach_mask(data: Any, mask: Any) -> object:
    if mask is None:
        return data
    if is_dask_array(data):
        import dask.array as da

        return da.ma.masked_array(data, da.broadcast_to(da.asarray(mask) != 0, data.shape))
    return np.ma.MaskedArray(data, np.broadcast_to(np.asarray(mask) != 0, np.shape(data)))


def _format_header(header: Any) -> str:
    """Return a FITS header as text, without the record, which a writer stores in its own way."""
    header = header.copy()
    header.pop("LOWLIGHT", None)
    return str(header.tostring())


def _update_header(header: Any, record: Record) -> Any:
    """Return a copy of a FITS header or dict, with `record` as JSON in the card LOWLIGHT."""
    header = header.copy()
    for key in (*_STALE_CARDS, *["BUNIT"] * (record["operation"] in _RESULT_UNITS)):
        header.pop(key, None)
    header["LOWLIGHT"] = encode_json(record)
    return header
