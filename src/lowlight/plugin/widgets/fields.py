"""magicgui input fields, and the label for messages."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from magicgui import widgets
from magicgui.types import FileDialogMode
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QAbstractItemView, QComboBox, QGridLayout, QLabel, QWidget

from lowlight.core.paths import parse_path
from lowlight.plugin.preview import is_preview_layer

# In pixels: about four rows.
_LAYER_LIST_HEIGHT = 84
# In pixels: the arrow and the padding of a combo box.
_COMBO_BOX_MARGIN = 44

type LayerTypes = type[Layer] | tuple[type[Layer], ...]


class MessageLabel(QLabel):
    """Selectable, word-wrapped text that is hidden when empty and never interpreted as HTML."""

    def __init__(self) -> None:
        super().__init__()
        self.is_error = False
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setWordWrap(True)
        self.setMinimumWidth(1)  # Otherwise a long path widens the dock.
        self.hide()

    def set_message(self, text: str, error_colour: str = "") -> None:
        """Show `text`, as an error if `error_colour` is given."""
        self.is_error = bool(error_colour)
        self.setText(text)
        self.setStyleSheet(f"color: {error_colour}" if error_colour else "")
        self.setVisible(bool(text))


def drop_none(**options: object) -> dict[str, object]:
    """Return the options that are not None, so that a copied call has only those that are set."""
    return {key: value for key, value in options.items() if value is not None}


class NumberField(widgets.LineEdit):
    """A number of any magnitude, which the fixed decimals of a spin box cannot represent.

    `placeholder` describes the meaning of an empty field. Without it, a value is required.
    """

    def __init__(self, value: float | None = None, placeholder: str = "") -> None:
        super().__init__(value="" if value is None else f"{value:g}")
        self.native.setPlaceholderText(placeholder)

    def parse_float(self) -> float | None:
        text = self.value.strip()
        return None if not text and self.native.placeholderText() else self._parse_text(text)

    def parse_floats(self) -> float | list[float] | None:
        """Return one number, or a list if the field holds several separated by spaces."""
        tokens = [token.rstrip(",;") for token in self.value.split()]
        return [self._parse_text(token) for token in tokens] if len(tokens) > 1 else self.parse_float()

    def parse_integer(self) -> int | None:
        value = self.parse_float()
        if value is not None and not value.is_integer():
            raise ValueError(f"{self.label} must be an integer, not {self.value!r}.")
        return None if value is None else int(value)

    def _parse_text(self, text: str) -> float:
        # A comma is a decimal separator, and is rejected where it could be a thousands separator.
        integer_part, comma, fraction_part = text.partition(",")
        is_ambiguous = comma and len(fraction_part) == 3 and integer_part.strip("-0")
        try:
            value = math.nan if is_ambiguous else float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            suffix = f", not {text!r}." if text else "."
            raise ValueError(f"{self.label} must be a number, such as 2.5{suffix}")
        return value


class ChoiceField(widgets.ComboBox):
    """A choice among the keys of `tooltips`, each with its own tooltip."""

    def __init__(self, tooltips: Mapping[str, str]) -> None:
        super().__init__(choices=list(tooltips))
        for row, tooltip in enumerate(tooltips.values()):
            self.native.setItemData(row, tooltip, Qt.ItemDataRole.ToolTipRole)


class OptionField[T](widgets.ComboBox):
    """A choice among the labels that are the keys of `options`."""

    def __init__(self, options: Mapping[str, T]) -> None:
        super().__init__(choices=list(options))
        self._options = options

    @property
    def option(self) -> T:
        """The value for the selected label."""
        return self._options[self.value]


class CheckBoxGrid(widgets.Container[widgets.Widget]):
    """A check box for each key of `labels`, in two columns."""

    def __init__(self, labels: Mapping[str, str], is_checked: bool = False) -> None:
        super().__init__(labels=False)
        self.checkboxes = {key: widgets.CheckBox(value=is_checked, text=text) for key, text in labels.items()}
        self.margins, grid = (0, 0, 0, 0), QWidget()
        layout = QGridLayout(grid)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        for index, checkbox in enumerate(self.checkboxes.values()):
            layout.addWidget(checkbox.native, *divmod(index, 2))
        self.native.layout().addWidget(grid)

    def list_checked_keys(self) -> list[str]:
        return [key for key, checkbox in self.checkboxes.items() if checkbox.value]


class FileField(widgets.FileEdit):
    """The path of an existing file whose name matches `pattern`."""

    dialog_mode = FileDialogMode.EXISTING_FILE

    def __init__(self, pattern: str | None = None) -> None:
        super().__init__(mode=self.dialog_mode, filter=pattern)
        self.choose_btn.text = "Choose…"

    @property
    def path(self) -> Path:
        """The path in the field; ``Path()`` if it is empty."""
        text = self.line_edit.value.strip()
        return parse_path(text) if text and "://" not in text else Path(text)


class DirectoryField(FileField):
    """The path of a directory."""

    dialog_mode = FileDialogMode.EXISTING_DIRECTORY


class _NameElider(QObject):
    """Shortens the names of the layers in `combo_box` at their start, because the channel is at their end."""

    def __init__(self, combo_box: QComboBox) -> None:
        super().__init__(combo_box)
        combo_box.installEventFilter(self)

    def eventFilter(self, combo_box: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize and isinstance(combo_box, QComboBox):
            _elide_names(combo_box)
        return False


def _elide_names(combo_box: QComboBox) -> None:
    metrics, width = combo_box.fontMetrics(), combo_box.width() - _COMBO_BOX_MARGIN
    for row in range(combo_box.count()):
        if (layer := combo_box.itemData(row)) is not None:
            combo_box.setItemText(row, metrics.elidedText(layer.name, Qt.TextElideMode.ElideLeft, width))


class LayerField(widgets.ComboBox):
    """One of the viewer's layers. The selection persists when layers are renamed or reordered.

    `empty_label` is the text of an entry for no layer. Without it, there is no such entry.
    """

    def __init__(self, viewer: ViewerModel, layer_types: LayerTypes = Image, empty_label: str = "") -> None:
        super().__init__()
        self._viewer, self._layer_types, self._empty_label = viewer, layer_types, empty_label
        self._name_elider = _NameElider(self.native)
        self.refresh_layers()

    def reset_choices(self, *_: object) -> None:
        """Do nothing: magicgui calls this on every reparenting, and `refresh_layers` sets the choices."""

    def list_layers(self) -> list[Layer]:
        return _list_layers(self._viewer, self._layer_types)

    def refresh_layers(self) -> None:
        selected_layer, layers = self.layer, self.list_layers()
        self.native.clear()
        if self._empty_label:
            self.native.addItem(self._empty_label, None)
        for layer in layers:
            self.native.addItem(layer.name, layer)
        _elide_names(self.native)
        if selected_layer in layers:
            self.value = selected_layer

    @property
    def layer(self) -> Layer | None:
        layer: Layer | None = self.native.currentData()
        return layer

    def has_layer(self, layer: Layer) -> bool:
        return layer is self.layer

    def require_layer(self, content_description: str) -> Layer:
        """Return the selected layer, or raise a ValueError that asks for `content_description`."""
        if self.layer is None:
            raise ValueError(f"Select the layer that contains {content_description}.")
        return self.layer


class LayerListField(widgets.Select):
    """Any number of the viewer's Image layers. A click toggles the selection of one."""

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__(choices=lambda _: [(layer.name, layer) for layer in _list_layers(viewer, Image)])
        self.native.setSelectionMode(QAbstractItemView.SelectionMode.MultiSelection)
        self.native.setFixedHeight(_LAYER_LIST_HEIGHT)
        self.native.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.native.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def has_layer(self, layer: Layer) -> bool:
        return layer in self.value

    def refresh_layers(self) -> None:
        selected_layers = self.get_value()
        self.reset_choices()
        self.value = [layer for layer in self.choices if layer in selected_layers]


def _list_layers(viewer: ViewerModel, layer_types: LayerTypes) -> list[Layer]:
    return [
        layer for layer in viewer.layers if isinstance(layer, layer_types) and not is_preview_layer(layer)
    ]


def create_button(text: str, tooltip: str, on_click: Callable[[], object]) -> widgets.PushButton:
    button = widgets.PushButton(text=text, tooltip=tooltip)
    button.clicked.connect(on_click, max_args=0)
    return button
