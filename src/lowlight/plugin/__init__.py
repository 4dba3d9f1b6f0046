"""The napari plugin, and the widgets' operations as functions for scripted viewers.

The functions need no display: they accept a ``napari.components.ViewerModel`` as well as a ``napari.Viewer``.
Wherever the Python API takes an array (``psf``, ``mask``, ``reference`` and so on) they also take a layer.
A list of layers is one image with a channel per layer; `get_channels` returns those of a file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image

from lowlight.core.diagnostics import emit_warnings, log_notes
from lowlight.core.stack import Stack
from lowlight.core.validation import validate_flag
from lowlight.noise.results import NoiseFit
from lowlight.plugin.channels import find_channel_layers
from lowlight.plugin.diagnostic_layers import Diagnostics
from lowlight.plugin.layer_specs import add_layers
from lowlight.plugin.layers import convert_layer_to_stack, unwrap_proxy
from lowlight.plugin.noise_fits import measure_noise, store_noise_models
from lowlight.plugin.requests import Request
from lowlight.plugin.result_layers import compute_layers, get_initial_window
from lowlight.plugin.results import PreparedResult, prepare_result
from lowlight.plugin.snapshot import LayerSnapshot

__all__ = ["as_stack", "calibrate", "deconvolve", "denoise", "estimate_noise", "get_channels", "simulate"]

type InputLayers = Image | str | Sequence[Image | str]
"""A layer or its name, or a list of these with one per channel."""


def denoise(
    viewer: ViewerModel,
    layer: InputLayers,
    *,
    residual: bool = False,
    return_std: bool = False,
    show_defects: bool = False,
    **options: object,
) -> Any:
    """Denoise an Image layer, or the channels of an image, and add the result above it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
    layer : napari.layers.Image or str, or a list with one per channel
        The layer or its name. The result of a large or lazy one is lazy, with its visible plane computed.
    residual : bool
        Also add a hidden layer of the input minus the result, in standard deviations of the noise.
        Structure in it is signal that was removed.
    return_std : bool
        Also add and return a hidden layer of each pixel's expected RMS error.
    show_defects : bool
        Also add a Labels layer of the replaced pixels, if there are any: 1 for a hot pixel, 2 for a cosmic
        ray, and 3 for a bad row or column.
    **options
        The other keywords of `lowlight.denoise`. Without `noise`, the model that `estimate_noise` stored on
        the layer is used; ``noise=None`` estimates it again.

    Returns
    -------
    napari.layers.Image
        The new layer, or a list for a list. With `return_std`, a pair of the result and its error.

    Examples
    --------
    >>> import lowlight.plugin, lowlight.samples, napari.components
    >>> viewer = napari.components.ViewerModel()
    >>> layer = viewer.add_image(lowlight.samples.cells().data, name="cells")
    >>> lowlight.plugin.denoise(viewer, layer).name
    'cells denoised'
    """
    diagnostics = Diagnostics(return_std, residual, show_defects)
    layers, result = _run_operation("denoise", viewer, layer, diagnostics, options)
    emit_warnings(result.warnings)
    return layers


def deconvolve(
    viewer: ViewerModel,
    layer: InputLayers,
    psf: object = "auto",
    *,
    residual: bool = False,
    return_std: bool = False,
    show_defects: bool = False,
    show_psf: bool = False,
    **options: object,
) -> Any:
    """Deconvolve an Image layer, or the channels of an image, and add the result above it.

    Parameters
    ----------
    viewer, layer, residual, return_std, show_defects
        As in `denoise`.
    psf : napari.layers.Image, or any `psf` of `lowlight.deconvolve`
    show_psf : bool
        Also add hidden layers of the PSF as it was used and, if it varies, of its lateral FWHM in pixels.
    **options
        The other keywords of `lowlight.deconvolve`. `noise` has the same default as in `denoise`.

    Returns
    -------
    napari.layers.Image
        As in `denoise`.
    """
    diagnostics = Diagnostics(return_std, residual, show_defects, show_psf)
    layers, result = _run_operation("deconvolve", viewer, layer, diagnostics, {"psf": psf, **options})
    emit_warnings(result.warnings)
    return layers


def simulate(viewer: ViewerModel, layer: InputLayers, noise: object, **options: object) -> Any:
    """Simulate a detector's recording of an Image layer, and add it above the layer.

    Parameters
    ----------
    viewer, layer
        As in `denoise`.
    noise : NoiseModel or one per channel
    **options
        The keywords of `lowlight.simulate`.

    Returns
    -------
    napari.layers.Image
        The new layer, in ADU. Its metadata hold `noise`, which `denoise` and `deconvolve` then use.
    """
    return _run_operation("simulate", viewer, layer, Diagnostics(), {"noise": noise, **options})[0]


def estimate_noise(viewer: ViewerModel, layer: InputLayers, **options: object) -> NoiseFit:
    """Estimate the noise of an Image layer, and store the models in ``layer.metadata["noise_models"]``.

    Parameters
    ----------
    viewer, layer
        As in `denoise`.
    **options
        The keywords of `lowlight.estimate_noise`, and `region`: a Shapes layer whose rectangles, ellipses
        and polygons restrict the estimate, in every plane.

    Returns
    -------
    NoiseFit
    """
    return _measure_and_store_noise("estimate_noise", viewer, layer, options)


def calibrate(
    viewer: ViewerModel, layer: InputLayers, darks: object, flats: object, axes: str | None = None
) -> NoiseFit:
    """Calibrate a detector from dark and flat frames, and store the models as `estimate_noise` does.

    Parameters
    ----------
    viewer, layer
        As in `denoise`.
    darks : napari.layers.Image or array
        The dark frames.
    flats : napari.layers.Image or array, or a list with one per light level
        The flat frames.
    axes : str, optional
        One letter per dimension of `darks` and of each stack of `flats`, or of one of their frames.

    Returns
    -------
    NoiseFit
    """
    return _measure_and_store_noise(
        "calibrate", viewer, layer, {"darks": darks, "flats": flats, "axes": axes}
    )


def get_channels(viewer: ViewerModel, layer: Image | str) -> list[Image]:
    """Return the layers of all channels of the image that `layer`, or the layer of that name, belongs to."""
    return find_channel_layers(unwrap_proxy(viewer).layers, _resolve_layers(viewer, layer)[0])


def as_stack(layer: Image | Sequence[Image], axes: str | None = None) -> Stack:
    """Return the full-resolution pixels of a layer, with its axes, geometry, colours and metadata.

    Parameters
    ----------
    layer : napari.layers.Image, or a list with one per channel
        The data of a single layer are not copied.
    axes : str, optional
        One letter per dimension of a layer. By default they come from its metadata or axis labels.

    Returns
    -------
    Stack
        With its scale and position in micrometres, seconds or arcseconds.
    """
    if isinstance(layer, list | tuple):
        return LayerSnapshot.from_layers(list(map(unwrap_proxy, layer)), axes).stack
    return convert_layer_to_stack(layer, axes)


def _resolve_layers(viewer: ViewerModel, layer: object) -> list[Image]:
    layers = [
        unwrap_proxy(viewer.layers[item] if isinstance(item, str) and item in viewer.layers else item)
        for item in (layer if isinstance(layer, list | tuple) else [layer])
    ]
    if not layers or not all(isinstance(item, Image) for item in layers):
        raise ValueError(
            f"layer must be an Image layer of the viewer, its name, or a list of these, not {layer!r:.60}"
        )
    return layers


def _run_operation(
    operation: str,
    viewer: ViewerModel,
    layer: InputLayers,
    diagnostics: Diagnostics,
    options: Mapping[str, object],
) -> tuple[Any, PreparedResult]:
    """Return the added layers in the form that `denoise` documents, and their result."""
    for name, value in diagnostics._asdict().items():
        validate_flag(value, name)
    viewer, sources = unwrap_proxy(viewer), _resolve_layers(viewer, layer)
    result = prepare_result(Request.from_layers(operation, sources, options, viewer.layers))
    log_notes(result.notes)
    layers = compute_layers(result, get_initial_window(viewer, sources[0]), diagnostics)
    outputs = {
        kind: items if isinstance(layer, list | tuple) else items[0]
        for kind, items in add_layers(viewer, sources, layers).items()
    }
    return (outputs["result"], outputs["error"]) if diagnostics.return_std else outputs["result"], result


def _measure_and_store_noise(
    operation: str, viewer: ViewerModel, layer: InputLayers, options: Mapping[str, object]
) -> NoiseFit:
    sources = _resolve_layers(viewer, layer)
    fit = measure_noise(Request.from_layers(operation, sources, options, unwrap_proxy(viewer).layers))
    store_noise_models(sources, fit)
    return fit
