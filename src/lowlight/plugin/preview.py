"""The layer that displays a preview above its source."""

from napari.components import ViewerModel
from napari.layers import Image, Layer

from lowlight.core.types import Float32Array, Window
from lowlight.plugin.geometry import LayerProperties, move_to_origin

_PREVIEW_KEY = "lowlight_preview"
_LINKED_PROPERTIES = ("contrast_limits", "colormap", "gamma")
_UPDATED_PROPERTIES = ("scale", "rotate", "shear", "translate", "affine", "contrast_limits")


def is_preview_layer(layer: Layer) -> bool:
    return _PREVIEW_KEY in layer.metadata


class PreviewLayer:
    """A layer with one window of a result at that window's coordinates, so other planes do not show it."""

    def __init__(self, viewer: ViewerModel, name: str) -> None:
        self._viewer, self._name = viewer, name
        self.layer: Image | None = None
        self._source: Layer | None = None

    def show_pixels(
        self,
        source: Layer,
        pixels: Float32Array,
        window: Window,
        properties: LayerProperties,
        link_contrast: bool,
    ) -> None:
        """Display `pixels` over `window` of `source`. With `link_contrast`, track the source's contrast."""
        properties = move_to_origin(properties, [part.start for part in window])
        if self.layer is not None and source is self._source:
            self.layer.data = pixels
            for name in _UPDATED_PROPERTIES:
                setattr(self.layer, name, properties[name])
            return
        self.remove_layer()
        selection = self._viewer.layers.selection
        active_layer = selection.active
        self.layer = self._viewer.add_image(
            pixels, name=self._name, metadata={_PREVIEW_KEY: True}, multiscale=False, **properties
        )
        selection.active, self._source = active_layer, source
        if link_contrast:
            for name in _LINKED_PROPERTIES:
                getattr(source.events, name).connect(self._copy_linked_properties)

    def _copy_linked_properties(self) -> None:
        for name in _LINKED_PROPERTIES:
            setattr(self.layer, name, getattr(self._source, name))

    def release_layer(self) -> Image | None:
        """Stop managing the layer, without removing it from the viewer, and return it."""
        if self._source is not None:
            for name in _LINKED_PROPERTIES:
                getattr(self._source.events, name).disconnect(self._copy_linked_properties)
        layer, self.layer, self._source = self.layer, None, None
        return layer

    def convert_to_result(self, data: object, properties: LayerProperties) -> Image:
        """Release the layer, assign `data` and `properties`, and return it hidden and on top."""
        layer, layers = self.release_layer(), self._viewer.layers
        assert layer is not None
        layer.visible = False
        layer.data = data
        for name in properties.keys() - {"rgb", "multiscale", "name"}:
            setattr(layer, name, properties[name])
        layer.name = properties["name"]  # Last, because renaming makes the widgets list the layer.
        layers.move(layers.index(layer), len(layers))
        return layer

    def remove_layer(self) -> None:
        layer = self.release_layer()
        if layer is not None and layer in self._viewer.layers:
            self._viewer.layers.remove(layer)
