"""The Poisson-Gaussian noise model of a detector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from os import PathLike
from typing import Any, overload

import numpy as np

from lowlight.core.types import BoolArray, Float32Array, Float64Array, FloatArray
from lowlight.core.validation import validate_float
lazy from lowlight.noise import serialisation

MODEL_FORMAT = 1
# In pixels. A wider correlation is background structure, not noise.
_MAX_CORRELATION_WIDTH = 8
_DATASHEET_KEYS = ("electrons_per_adu", "read_noise_electrons", "offset", "em_gain", "saturation")


@dataclass(frozen=True)
class Correlation:
    """Spatial correlation of the noise: Gaussian-filtered white noise plus an unfiltered component.

    Parameters
    ----------
    width_y, width_x : float
        Standard deviations of the Gaussian filter, in pixels, from 0 to 8.
    white : float
        The fraction of the variance that is not filtered, from 0 to 1.
    """

    width_y: float = 0.0
    width_x: float = 0.0
    white: float = 0.0

    def __post_init__(self) -> None:
        maxima = {"width_y": _MAX_CORRELATION_WIDTH, "width_x": _MAX_CORRELATION_WIDTH, "white": 1}
        for name, maximum in maxima.items():
            vars(self)[name] = validate_float(getattr(self, name), f"correlation {name}", 0, maximum)

    @property
    def is_white(self) -> bool:
        """Whether the noise of different pixels is uncorrelated."""
        return self.white == 1 or max(self.width_y, self.width_x) == 0

    def autocorrelation(self, radius: int) -> Float64Array:
        """Compute the correlation coefficient at each lag.

        Parameters
        ----------
        radius : int
            The maximum lag along Y and X, in pixels.

        Returns
        -------
        ndarray
            Shape ``(2 * radius + 1, 2 * radius + 1)``, with lag 0 at the centre.
        """
        along_y, along_x = (compute_lag_correlations(width, radius) for width in (self.width_y, self.width_x))
        coefficients: Float64Array = (1 - self.white) * np.outer(along_y, along_x)
        coefficients[radius, radius] = 1
        return coefficients


def compute_filter_taps(width: float) -> Float64Array:
    """Compute a 1-D Gaussian filter of `width` pixels, normalised to preserve the variance of white noise."""
    radius = math.ceil(4 * width)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(width, 1e-3)) ** 2)
    return np.asarray(taps / np.sqrt(taps @ taps))


def compute_lag_correlations(width: float, radius: int) -> Float64Array:
    """Compute the autocorrelation of `compute_filter_taps` at lags from -`radius` to `radius`."""
    taps = compute_filter_taps(width)
    return np.asarray(np.correlate(np.pad(taps, radius), taps, "valid"))


@dataclass(frozen=True, eq=False)
class PixelMaps:
    """Per-pixel calibration of an sCMOS sensor. All maps have shape (rows, columns).

    Parameters
    ----------
    gain : ndarray
        ADU per photoelectron.
    offset, read_noise : ndarray
        In ADU.
    hot : ndarray of bool
        True at hot pixels.
    """

    gain: Float32Array
    offset: Float32Array
    read_noise: Float32Array
    hot: BoolArray

    def __post_init__(self) -> None:
        for name in ("gain", "offset", "read_noise", "hot"):
            values = np.asarray(getattr(self, name))
            if values.dtype.kind not in "buif" or values.ndim != 2 or values.shape != np.shape(self.gain):
                raise ValueError(
                    f"the {name} map must be a 2-D numeric array with the same shape as the other maps, "
                    f"but has dtype {values.dtype} and shape {values.shape}"
                )
            plane = np.array(values, bool if name == "hot" else np.float32)
            if not np.isfinite(plane).all() or (name != "offset" and (plane < 0).any()):
                requirement = "finite" if name == "offset" else "finite and non-negative"
                raise ValueError(f"the {name} map must be {requirement}")
            plane.flags.writeable = False
            vars(self)[name] = plane

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PixelMaps) and all(
            np.array_equal(plane, vars(other)[name]) for name, plane in vars(self).items()
        )

    def __hash__(self) -> int:
        return hash(self.gain.shape)


@dataclass(frozen=True)
class NoiseModel:
    """A detector that records ``gain * Poisson(photons) + Normal(offset, read_noise**2)``.

    Parameters
    ----------
    gain : float
        ADU per photoelectron, the reciprocal of a data sheet's e⁻/ADU. 0 means constant noise.
    offset, read_noise : float
        In ADU.
    correlation : Correlation
        Between neighbouring pixels. It does not change the variance of a pixel.
    saturation : float, optional
        The level at which pixels clip, in ADU.
    maps : PixelMaps, optional
        Per-pixel values. `gain`, `offset` and `read_noise` are then the sensor's typical values.
    excess_noise_factor : float
        The factor F by which an EM register multiplies the sigma of the shot noise. `gain` includes F², so
        a photoelectron adds ``gain / F**2`` ADU to the mean. Only `simulate` depends on it.

    Examples
    --------
    >>> NoiseModel(gain=2, offset=100, read_noise=3).variance(150)
    109.0
    """

    gain: float
    offset: float = 0.0
    read_noise: float = 0.0
    correlation: Correlation = Correlation()
    saturation: float | None = None
    maps: PixelMaps | None = None
    excess_noise_factor: float = 1.0

    def __post_init__(self) -> None:
        minima = {"gain": 0, "offset": -math.inf, "read_noise": 0, "excess_noise_factor": 1}
        for name, minimum in minima.items():
            vars(self)[name] = validate_float(getattr(self, name), name, minimum)
        if self.gain == self.read_noise == 0:
            raise ValueError("gain and read_noise are both 0, so the variance is 0; pass a positive gain")
        if not isinstance(self.correlation, Correlation):
            raise ValueError(f"correlation must be a Correlation, not {self.correlation!r}")
        if self.saturation is not None:
            saturation = vars(self)["saturation"] = validate_float(self.saturation, "saturation")
            if saturation <= self.offset:
                raise ValueError(f"saturation ({saturation:g}) must be above the offset ({self.offset:g})")
        if self.maps is not None and not isinstance(self.maps, PixelMaps):
            raise ValueError(f"maps must be PixelMaps, not {type(self.maps).__name__}")
        if self.maps and self.gain and not self.maps.gain.all():
            raise ValueError(
                "the gain map must be above 0; set dead pixels to the typical gain and mark them as hot"
            )

    @overload
    def variance(self, mean: float) -> float: ...
    @overload
    def variance(self, mean: FloatArray) -> Float64Array: ...
    def variance(self, mean: float | FloatArray) -> float | FloatArray:
        """Compute the variance, in ADU², of pixels whose expected value is `mean` ADU."""
        return self.gain * (mean - self.offset) + self.read_noise**2

    @classmethod
    def from_datasheet(
        cls,
        electrons_per_adu: float,
        read_noise_electrons: float = 0.0,
        offset: float = 0.0,
        em_gain: float = 1.0,
        saturation: float | None = None,
    ) -> NoiseModel:
        """Create a model from the values in a camera's data sheet.

        Parameters
        ----------
        electrons_per_adu : float
            The conversion factor of the output amplifier, in e⁻/ADU.
        read_noise_electrons : float
            The read noise of the output amplifier, in e⁻.
        offset : float
            In ADU.
        em_gain : float
            The electron-multiplying gain. The register multiplies the shot variance by 2 − 1/`em_gain`.
            That factor is included in the model's gain, and its square root is `excess_noise_factor`.
        saturation : float, optional
            In ADU.
        """
        if validate_float(electrons_per_adu, "electrons_per_adu") <= 0:
            raise ValueError(
                f"electrons_per_adu, the gain in e⁻/ADU, must be above 0, not {electrons_per_adu}"
            )
        gain = (2 * validate_float(em_gain, "em_gain", 1) - 1) / electrons_per_adu
        read_noise = validate_float(read_noise_electrons, "read_noise_electrons", 0) / electrons_per_adu
        excess_noise_factor = math.sqrt(2 - 1 / float(em_gain))
        return cls(gain, offset, read_noise, saturation=saturation, excess_noise_factor=excess_noise_factor)

    @classmethod
    def from_pogain(cls, a: float, b: float) -> NoiseModel:
        """Create the model of ``Poisson(a * x) / a + Normal(0, b**2)``."""
        if validate_float(a, "a") <= 0:
            raise ValueError(f"a must be above 0, not {a}")
        return cls(1 / a, 0, validate_float(b, "b", 0))

    def to_pogain(self) -> tuple[float, float]:
        """Return PoGaIN's (a, b), which apply to pixels from which the offset has been subtracted."""
        return 1 / self.gain if self.gain else math.inf, self.read_noise

    def describe(self, *, is_read_noise_measured: bool = False) -> str:
        """Format the model as one line, with the gain in both ADU/e⁻ and e⁻/ADU.

        A read noise of 0 is printed as not measured, unless `is_read_noise_measured` is True.
        """
        if self.gain:
            electrons = self.read_noise * self.excess_noise_factor**2 / self.gain
            read_noise = f"{self.read_noise:.4g} ADU ({electrons:.3g} e⁻)"
            parts = [
                f"gain {self.gain:.4g} ADU/e⁻ ({1 / self.gain:.4g} e⁻/ADU)",
                f"offset {self.offset:.5g} ADU",
                f"read noise {read_noise if self.read_noise or is_read_noise_measured else 'not measured'}",
            ]
            if self.excess_noise_factor != 1:
                parts[0] += f" including the square of the excess noise factor {self.excess_noise_factor:.3g}"
        else:
            parts = [f"constant noise of {self.read_noise:.4g} ADU", "gain not measurable"]
        if not self.correlation.is_white:
            table = self.correlation.autocorrelation(1)
            parts.append(f"correlation of neighbours {table[0, 1]:.2f} in Y and {table[1, 0]:.2f} in X")
        if self.saturation is not None:
            parts.append(f"saturation {self.saturation:.6g} ADU")
        if self.maps:
            row_count, column_count = self.maps.hot.shape
            parts.append(f"maps of {row_count} × {column_count} pixels, {self.maps.hot.sum()} of them hot")
        return ", ".join(parts)

    def to_dict(self) -> dict[str, object]:
        """Serialise the scalar parameters. Maps become ``"maps": True``, which `from_dict` rejects."""
        return {
            "format": MODEL_FORMAT,
            **{name: getattr(self, name) for name in ("gain", "offset", "read_noise", "saturation")},
            "correlation": asdict(self.correlation),
            # Omitted when 1, so that earlier releases read every model that they can represent.
            **({"excess_noise_factor": self.excess_noise_factor} if self.excess_noise_factor != 1 else {}),
            **({"maps": True} if self.maps else {}),
        }

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> NoiseModel:
        """Create a model from the output of `to_dict`, or from the keywords of `from_datasheet`.

        Parameters
        ----------
        entry : mapping
            Only ``gain`` or ``electrons_per_adu`` is required. All values are validated.
        """
        if not isinstance(entry, Mapping):
            raise ValueError(
                f'a noise model must be a mapping such as {{"gain": 2.2, "offset": 100}}, not {entry!r:.40}'
            )
        parameters = dict(entry)
        validate_model_format(parameters.pop("format", MODEL_FORMAT))
        if "electrons_per_adu" in parameters:
            _validate_keys(parameters, _DATASHEET_KEYS, "a data sheet noise model")
            return cls.from_datasheet(**parameters)
        _validate_keys(parameters, [field.name for field in fields(cls)], "a noise model")
        if "gain" not in parameters:
            raise ValueError("a noise model requires gain (ADU per electron) or electrons_per_adu")
        if not isinstance(parameters.get("maps"), PixelMaps | None):
            raise ValueError(
                "the noise model has per-pixel maps that this entry does not contain; load it from its file"
            )
        correlation = parameters.pop("correlation", None) or {}
        if isinstance(correlation, Mapping):
            _validate_keys(correlation, [field.name for field in fields(Correlation)], "correlation")
            correlation = Correlation(**correlation)
        return cls(**parameters, correlation=correlation)

    def save(self, path: str | PathLike[str], overwrite: bool = True) -> None:
        """Write the model to `path` as JSON, and any maps to an .npz file in the same directory."""
        save_models(path, [self], overwrite)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> NoiseModel:
        """Read the JSON file at `path`, which must contain exactly one model."""
        models = load_models(path)
        if len(models) != 1 or models[0] is None:
            raise ValueError(
                f"{path} contains {len(models)} channel(s), not one model; read it with load_models"
            )
        return models[0]


def validate_model_format(version: object) -> None:
    """Raise ValueError unless `version` is the supported value of the ``format`` key."""
    if version != MODEL_FORMAT:
        raise ValueError(f"this Lowlight version reads noise model format {MODEL_FORMAT}, not {version!r}")


def _validate_keys(entry: Mapping[str, object], valid_keys: Sequence[str], description: str) -> None:
    if invalid_keys := [key for key in entry if key not in valid_keys]:
        raise ValueError(
            f"{description} has no field {invalid_keys[0]!r}; valid fields are {', '.join(valid_keys)}"
        )


def get_recorded_models(models: Sequence[NoiseModel | None]) -> list[object]:
    """Get `models` as a record stores them: as dicts, except for those with maps, which a dict would lose."""
    return [model if model is None or model.maps else model.to_dict() for model in models]


def save_models(
    path: str | PathLike[str], models: Sequence[NoiseModel | None], overwrite: bool = True
) -> None:
    """Write one noise model per channel, atomically.

    Parameters
    ----------
    path : path-like
        The JSON file. Per-pixel maps are written to .npz files in the same directory.
    models : sequence of NoiseModel or None
        None marks a constant channel.
    overwrite : bool
        If False, an existing file raises FileExistsError.
    """
    serialisation.write_models(path, models, overwrite)


def load_models(path: str | PathLike[str]) -> list[NoiseModel | None]:
    """Read one noise model per channel.

    Parameters
    ----------
    path : path-like
        A JSON file that contains a model, a list of models or a fit.

    Returns
    -------
    list of NoiseModel or None
        None marks a constant channel.
    """
    return serialisation.read_models(path)
