"""Layouts that arrange fields in a narrow dock."""

from collections.abc import Callable

from magicgui import widgets
from magicgui.widgets.bases import BaseValueWidget
from qtpy.QtCore import QEvent, QObject, QSize, Qt
from qtpy.QtWidgets import (
    QComboBox,
    QFormLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QScrollArea,
    QSizePolicy,
    QWidget,
)
from superqt import QCollapsible

from lowlight.plugin.widgets.fields import CheckBoxGrid, MessageLabel

# In pixels: fits the longest label, and leaves 230 for a field in a dock of 400.
_LABEL_WIDTH = 136
_PREFERRED_WIDTH = 400
# In pixels: covers the padding that napari's style sheet gives a scroll area.
_FRAME_HEIGHT = 8


class ScrollArea(QScrollArea):
    """Scrolls `content` vertically, and prefers the height at which it need not."""

    def __init__(self, content: QWidget) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWidget(content)

    def sizeHint(self) -> QSize:
        content = self.widget()
        assert content is not None
        height = content.heightForWidth(max(content.width(), _PREFERRED_WIDTH * 3 // 4))
        return QSize(_PREFERRED_WIDTH - 20, max(height, content.minimumSizeHint().height()) + _FRAME_HEIGHT)

    def eventFilter(self, content: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.LayoutRequest:
            self.updateGeometry()
        return super().eventFilter(content, event)


def create_row(*items: widgets.Widget) -> QWidget:
    """Return a widget with `items` in a horizontal layout."""
    row = QWidget()
    layout = QHBoxLayout(row)
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        layout.addWidget(item.native)
    return row


class Form(QWidget):
    """Labelled rows with tooltips and conditional visibility. `on_change` is called when a field changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._on_change = on_change
        self._rows: list[tuple[QLabel, QWidget, Callable[[], bool]]] = []
        self.fields: list[widgets.Widget] = []
        self._layout = QFormLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setVerticalSpacing(4)
        self._layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)

    def add_field[F: widgets.Widget](
        self, label: str, field: F, tooltip: str, is_visible: Callable[[], bool] = lambda: True
    ) -> F:
        """Append a row that is shown while ``is_visible()`` is true, and return `field`."""
        label_widget = QLabel(label)
        label_widget.setFixedWidth(_LABEL_WIDTH)
        label_widget.setBuddy(field.native)
        field.tooltip = rich_tooltip = f"<p>{tooltip}</p>"  # Qt wraps only rich text.
        label_widget.setToolTip(rich_tooltip)
        if not isinstance(field, widgets.CheckBox):
            field.label = label
        if isinstance(field.native, QComboBox):  # A long entry must not widen the dock.
            field.native.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        field.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for item in field.checkboxes.values() if isinstance(field, CheckBoxGrid) else [field]:
            if isinstance(item, BaseValueWidget):
                item.changed.connect(self._on_change, max_args=0)
        self.fields.append(field)
        self._layout.addRow(label_widget, field.native)
        self._rows.append((label_widget, field.native, is_visible))
        return field

    def add_hint(self) -> MessageLabel:
        """Append a row of italic text, and return its label."""
        hint = MessageLabel()
        hint.setObjectName("hint")
        self._layout.addRow(hint)
        return hint

    def update_visibility(self) -> None:
        for label_widget, field_widget, is_visible in self._rows:
            is_row_visible = is_visible()
            for widget in (label_widget, field_widget):
                if hasattr(self._layout, "setRowVisible"):  # Before Qt 6.4 a hidden row keeps its spacing.
                    self._layout.setRowVisible(widget, is_row_visible)
                widget.setVisible(is_row_visible)


def create_collapsible_section(title: str, content: QWidget) -> QCollapsible:
    """Return a collapsed section that contains `content`."""
    section = QCollapsible()
    section.setDuration(0)
    container, button = section.content(), section.toggleButton()
    button.setStyleSheet("text-align: left; background: transparent; font-weight: bold; padding-left: 0")
    button.setIconSize(QSize(0, 0))  # The icons keep their initial colour; a text arrow follows the theme.
    section_layout, container_layout = section.layout(), container.layout()
    assert section_layout is not None and container_layout is not None
    section_layout.setContentsMargins(0, 0, 0, 0)
    container_layout.setContentsMargins(0, 0, 0, 0)
    container_layout.addWidget(content)
    unlimited_height = content.maximumHeight()

    def update_section(is_expanded: bool) -> None:
        button.setText(f"{'▾' if is_expanded else '▸'} {title}")
        container.setVisible(is_expanded)  # Removes collapsed fields from the tab order.
        # QCollapsible fixes the maximum height on expansion, which would clip rows that appear later.
        container.setMaximumHeight(unlimited_height)

    section.toggled.connect(update_section)
    update_section(False)
    return section
