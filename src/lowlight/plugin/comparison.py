"""A side-by-side view of input and result. Both sides share the viewer's camera and sliders."""

from collections.abc import Sequence
from dataclasses import dataclass

from napari.components import ViewerModel
from napari.layers import Layer

from lowlight.plugin.viewport import get_layer_controller

# The largest stride that napari's grid accepts.
_MAX_STRIDE = 50
# In screen pixels, between the two sides.
_SPACING = 4


@dataclass(frozen=True)
class Comparison:
    """The state of a viewer before `start_comparison`."""

    viewer: ViewerModel
    grid_settings: dict[str, object]
    visibility: dict[Layer, bool]

    def restore_view(self) -> None:
        """Return to the earlier layout and visibility, and keep the region and the slice in view."""
        for layer, is_visible in self.visibility.items():
            if layer in self.viewer.layers:
                _set_visibility(self.viewer, layer, is_visible)
        _configure_grid(self.viewer, self.grid_settings, 2)


def start_comparison(viewer: ViewerModel, sources: Sequence[Layer], results: Sequence[Layer]) -> Comparison:
    """Show only `sources` on the left and `results` on the right, each side as a composite."""
    layers, grid = viewer.layers, viewer.canvas.grid
    settings = {name: getattr(grid, name) for name in ("stride", "shape", "spacing", "enabled")}
    comparison = Comparison(viewer, settings, {layer: layer.visible for layer in layers})
    # The grid puts each run of `stride` layers, hidden ones included, into one cell.
    result_indices = [layers.index(layer) for layer in results]
    stride = min(result_indices)
    if not (max(map(layers.index, sources)) < stride <= _MAX_STRIDE and max(result_indices) < 2 * stride):
        for index, layer in enumerate((*sources, *results)):
            layers.move(layers.index(layer), index)
        stride = len(sources)
    for layer in layers:
        _set_visibility(viewer, layer, layer in sources or layer in results)
    _configure_grid(viewer, {"stride": stride, "shape": (1, 2), "spacing": _SPACING, "enabled": True}, 0.5)
    return comparison


def _set_visibility(viewer: ViewerModel, layer: Layer, is_visible: bool) -> None:
    if is_visible and not layer.visible:
        get_layer_controller(viewer).show_unless_blocking(layer)
    elif not is_visible:
        layer.visible = False


def _configure_grid(viewer: ViewerModel, settings: dict[str, object], zoom_factor: float) -> None:
    """Apply `settings`, and undo napari's reset of the camera. A side shows the same region at half zoom."""
    camera = viewer.scene.camera
    centre, zoom, angles = camera.center, zoom_factor * camera.zoom, camera.angles
    viewer.canvas.grid.update(settings)
    camera.center, camera.zoom, camera.angles = centre, zoom, angles
