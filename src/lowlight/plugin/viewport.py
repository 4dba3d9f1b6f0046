"""The part of a layer that a viewer displays, and the management of lazy layers as it changes."""

import math
import weakref

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.settings import get_settings
from napari.utils.events import Event, EventEmitter
from napari.utils.notifications import show_warning

from lowlight.core.dask_source import get_array_source, is_dask_array
from lowlight.core.slices import get_full_window, get_window_shape
from lowlight.core.types import Window
from lowlight.plugin.layers import AXES_KEY, convert_world_to_data, get_full_resolution_data
from lowlight.plugin.tile_cache import TileCache

# The maximum that napari may restore for one view while its GUI is blocked: about ten seconds of work.
MAX_RESTORED_VOXELS = 2**25
# The maximum that napari may load for one view: a float32 texture of 4 GB.
MAX_LOADED_VOXELS = 2**30
# The step by which a window that exceeds its voxel limit shrinks along its longest sides.
_SHRINK_FACTOR = 0.97


def get_displayed_dimensions(viewer: ViewerModel, layer: Layer) -> list[int]:
    """Return the dimensions of `layer` that are on the canvas."""
    offset = viewer.dims.ndim - layer.ndim
    return [dim - offset for dim in viewer.dims.order if dim >= offset][-viewer.dims.ndisplay :]


def get_current_slice(viewer: ViewerModel, layer: Layer) -> Window:
    """Return the window of the plane, or in a 3-D view the volume, that the sliders select."""
    point = convert_world_to_data(layer, viewer.dims.point, viewer.dims.units)
    window = list(get_full_window(get_full_resolution_data(layer).shape))
    for dim in set(range(layer.ndim)).difference(get_displayed_dimensions(viewer, layer)):
        index = int(np.clip(np.round(point[dim]), 0, window[dim].stop - 1))
        window[dim] = slice(index, index + 1)
    return tuple(window)


def get_visible_window(viewer: ViewerModel, layer: Layer, max_voxel_count: int) -> Window:
    """Return the visible part of the current slice, cropped to `max_voxel_count` around the canvas centre."""
    window, dims = list(get_current_slice(viewer, layer)), get_displayed_dimensions(viewer, layer)
    lower, upper = np.zeros(len(dims), int), np.array([window[dim].stop for dim in dims])
    if len(dims) == 2:
        corners = (layer.corner_pixels + np.array([[0], [1]])) * layer.downsample_factors[layer.data_level]
        corners = np.clip(np.round(corners[:, dims]).astype(int), 0, upper)
        # The corners are degenerate before the first draw, and when the layer is outside the canvas.
        if (corners[1] - corners[0] > 1).all():
            lower, upper = corners
    world_centre = np.array(viewer.dims.point, float)
    world_centre[list(viewer.dims.displayed)] = viewer.scene.camera.center[-len(viewer.dims.displayed) :]
    centre = np.round(convert_world_to_data(layer, world_centre, viewer.dims.units))[dims]
    sizes = upper - lower
    while math.prod(sizes.tolist()) > max_voxel_count:
        sizes = np.minimum(sizes, int(sizes.max() * _SHRINK_FACTOR))
    starts = np.clip(centre - sizes // 2, lower, upper - sizes)
    for dim, start, size in zip(dims, starts, sizes, strict=True):
        window[dim] = slice(int(start), int(start + size))
    return tuple(window)


def is_async_slicing_enabled() -> bool:
    return bool(get_settings().experimental.async_)


def _get_tile_cache(layer: Layer) -> TileCache | None:
    source = get_array_source(get_full_resolution_data(layer)) if isinstance(layer, Image) else None
    return source if isinstance(source, TileCache) else None


def _count_restored_voxels(cache: TileCache, window: Window) -> int:
    """Return the voxels to restore for `window`, rounded up to whole tiles."""
    return math.prod(
        min(math.ceil(length / step) * step, size)
        for length, step, size in zip(get_window_shape(window), cache.chunks, cache.shape, strict=True)
    )


def _is_view_blocking(viewer: ViewerModel, layer: Layer) -> bool:
    """Return whether `layer` is a lazy Lowlight layer whose current view would block the GUI."""
    if not (
        isinstance(layer, Image)
        and AXES_KEY in layer.metadata
        and is_dask_array(get_full_resolution_data(layer))
    ):
        return False
    dims = get_displayed_dimensions(viewer, layer)
    if math.prod(layer.level_shapes[-1][dims].tolist()) > MAX_LOADED_VOXELS:
        return True
    cache = _get_tile_cache(layer)
    is_across_planes = any(layer.metadata[AXES_KEY][dim : dim + 1] not in "YX" for dim in dims)
    if not cache or not is_across_planes or layer.multiscale or is_async_slicing_enabled():
        return False
    window = get_current_slice(viewer, layer)
    return _count_restored_voxels(cache, window) > MAX_RESTORED_VOXELS and not cache.has_window(window)


class LazyLayerController:
    """Prefetches the neighbouring tiles of lazy results, and hides a layer whose view would block the GUI."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer_reference = weakref.ref(viewer)
        self._hidden_layers: weakref.WeakSet[Layer] = weakref.WeakSet()
        events = viewer.dims.events
        for emitter, callback in (
            (events.ndisplay, self._hide_blocking_layers),
            (events.order, self._hide_blocking_layers),
            (events.point, self.prefetch_neighbours),
        ):
            # These must precede slicing. Only napari's own objects, such as an emitter, can run first.
            relay = EventEmitter(type_name="relay")
            relay.connect(callback)
            emitter.connect(relay, position="first")
        events.ndisplay.connect(self._restore_hidden_layers)
        events.order.connect(self._restore_hidden_layers)
        viewer.layers.events.removed.connect(self._cancel_prefetch)

    def _list_layers(self) -> list[Layer]:
        viewer = self._viewer_reference()
        return list(viewer.layers) if viewer else []

    def _is_blocking(self, layer: Layer) -> bool:
        viewer = self._viewer_reference()
        return viewer is not None and _is_view_blocking(viewer, layer)

    def show_unless_blocking(self, layer: Layer) -> None:
        """Show `layer`, or hide it with a warning for as long as its view would block the GUI."""
        layer.visible = not self._is_blocking(layer)
        if layer.visible:
            self._hidden_layers.discard(layer)
        elif layer not in self._hidden_layers:
            self._hidden_layers.add(layer)
            show_warning(
                f"Lowlight hid {layer.name!r}: this view needs so much of it that napari would freeze. "
                "It is shown again in the YX view. To see a result in this view, use Save to file first."
            )

    def _hide_blocking_layers(self) -> None:
        for layer in self._list_layers():
            if layer.visible and self._is_blocking(layer):
                self.show_unless_blocking(layer)

    def _restore_hidden_layers(self) -> None:
        for layer in self._list_layers():
            if layer in self._hidden_layers:
                self.show_unless_blocking(layer)

    def prefetch_neighbours(self) -> None:
        if (viewer := self._viewer_reference()) is None:
            return
        for layer in self._list_layers():
            if cache := _get_tile_cache(layer):
                window = get_current_slice(viewer, layer)
                is_eligible = layer.visible and not layer.multiscale and not self._is_blocking(layer)
                cache.prefetch_windows([window, *cache.get_neighbour_windows(window)] if is_eligible else [])

    def _cancel_prefetch(self, event: Event) -> None:
        if cache := _get_tile_cache(event.value):
            cache.prefetch_windows([])


_controllers: weakref.WeakKeyDictionary[ViewerModel, LazyLayerController] = weakref.WeakKeyDictionary()


def get_layer_controller(viewer: ViewerModel) -> LazyLayerController:
    """Return the controller of `viewer`, which is attached on first use and lives as long as the viewer."""
    if viewer not in _controllers:
        _controllers[viewer] = LazyLayerController(viewer)
    return _controllers[viewer]
