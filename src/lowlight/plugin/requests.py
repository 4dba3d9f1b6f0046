"""A widget's settings as a call that can be deferred, compared with another, or formatted as Python."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from napari.layers import Layer

import lowlight
from lowlight.core.stack import Stack
from lowlight.plugin.channels import find_matching_channels
from lowlight.plugin.layers import AXES_SOURCE_DEFAULT, NOISE_MODELS_KEY, get_full_resolution_data
from lowlight.plugin.region import Region
from lowlight.plugin.snapshot import LayerSnapshot

# The options that hold one value per pixel of the input.
_PER_PIXEL_OPTIONS = ("mask", "variance", "background", "reference", "weights")


class Placeholder(Enum):
    """An argument of a `DeferredCall` that is not known to a widget's fields."""

    INPUT_IMAGE = auto()
    """The input layers, or in a batch each file's image."""


@dataclass(frozen=True)
class DeferredCall:
    """``lowlight.<function_name>(*arguments, **keywords)``, deferred because it may be slow."""

    function_name: str
    arguments: tuple[object, ...] = ()
    keywords: dict[str, object] = field(default_factory=dict)
    modification_time_ns: int = 0
    """The modification time of the file that the call reads, so that a changed file compares unequal."""
    attribute_name: str = ""
    """The attribute of the returned object that is the call's value, if it is not the object itself."""

    @classmethod
    def from_file(cls, function_name: str, path: Path, content_description: str) -> Self:
        """Return the call that loads `path`. Error messages ask for `content_description`."""
        if path == Path():
            raise ValueError(f"Select the file that contains {content_description}.")
        if not path.exists():
            raise ValueError(f"{path} does not exist; select the file that contains {content_description}.")
        return cls(function_name, (str(path),), modification_time_ns=path.stat().st_mtime_ns)


@dataclass(frozen=True)
class Request:
    """``lowlight.plugin.<operation>(viewer, source, **options)``."""

    operation: str
    source: LayerSnapshot
    options: dict[str, object]

    @classmethod
    def from_layers(
        cls, operation: str, layers: Sequence[Layer], options: Mapping[str, Any], all_layers: Iterable[Layer]
    ) -> Self:
        """Snapshot `layers`, which are one image or its channels, and the layers in `options`.

        A layer in `options` stands for all channels of its image among `all_layers`, if they match `layers`.
        A restoration with neither `noise` nor `variance` uses the noise models stored on `layers`.
        """
        options = dict(options)
        axes = options.pop("axes", None)
        if operation == "calibrate" and axes:  # They describe the frames, and not the layers.
            options["axes"], axes = axes, None
        source = LayerSnapshot.from_layers(layers, axes)
        has_noise = "noise" in options or options.get("variance") is not None
        has_stored_noise = any(NOISE_MODELS_KEY in layer.metadata for layer in layers)
        if operation in ("denoise", "deconvolve") and not has_noise and has_stored_noise:
            options["noise"] = [model for layer in layers for model in _get_noise_models(layer, axes)]
        if options.get("region") is not None:
            options["region"] = Region.from_shapes(options["region"], layers[0], source.layer_stacks[0].axes)
        converter = _SnapshotConverter(source, layers, list(all_layers))
        return cls(operation, source, {key: converter.convert(value, key) for key, value in options.items()})

    def format_as_python(self, extra_keywords: Mapping[str, object] | None = None) -> str:
        """Return code that repeats the request, with `extra_keywords`, in napari's console or a script."""
        stack, has_guessed_axes = self.source.layer_stacks[0], self.operation == "calibrate"
        has_guessed_axes |= stack.metadata["axes_source"] == AXES_SOURCE_DEFAULT
        keywords = {} if has_guessed_axes else {"axes": repr(stack.axes)}
        options = self.options | dict(extra_keywords or {})
        keywords |= {key: _format_as_python(value) for key, value in options.items()}
        noise = self.options.get("noise")
        if isinstance(noise, list) and any(getattr(model, "maps", None) for model in noise):
            del keywords["noise"]  # Maps are too large for a literal, and the layers' models are the default.
        arguments = ["viewer", _format_layers(self.source), *(f"{k}={v}" for k, v in keywords.items())]
        body = "".join(f"    {argument},\n" for argument in arguments)
        return (
            f"import lowlight as ll\nimport lowlight.plugin\n\nlowlight.plugin.{self.operation}(\n{body})\n"
        )


def _get_noise_models(layer: Layer, axes: str | None) -> list[object]:
    """Return the models that are stored on one channel's `layer`, or else the call that estimates one."""
    if NOISE_MODELS_KEY in layer.metadata:
        models = layer.metadata[NOISE_MODELS_KEY]
        return list(models) if isinstance(models, list | tuple) else [models]
    snapshot = LayerSnapshot.from_layers([layer], axes)
    return [DeferredCall("estimate_noise", (snapshot,), attribute_name="model")]


@dataclass(frozen=True)
class _SnapshotConverter:
    """Replaces the layers in the options of a request for `layers`, whose snapshot is `source`."""

    source: LayerSnapshot | None = None
    """None in a batch."""
    layers: Sequence[Layer] = ()
    all_layers: Sequence[Layer] = ()

    def convert(self, value: object, key: str) -> object:
        if value is Placeholder.INPUT_IMAGE and self.source:
            return self.source
        if isinstance(value, Layer):
            return self._convert_layer(value, key)
        if isinstance(value, DeferredCall):
            arguments = tuple(self.convert(item, key) for item in value.arguments)
            user_axes = next((item.user_axes for item in arguments if isinstance(item, LayerSnapshot)), None)
            keywords = value.keywords | {"axes": user_axes} if user_axes else value.keywords
            return replace(value, arguments=arguments, keywords=keywords)
        if isinstance(value, list) and key == "flats":  # The channels of one image are one light level.
            items = [self.convert(item, key) for item in value]
            snapshots = [item for item in items if isinstance(item, LayerSnapshot)]
            return list(dict.fromkeys(snapshots)) if len(snapshots) == len(items) else items
        if isinstance(value, list):  # It already has one entry per channel, or per frame.
            return [_SnapshotConverter(self.source).convert(item, key) for item in value]
        return value

    def _convert_layer(self, layer: Layer, key: str) -> LayerSnapshot:
        if len(self.layers) < 2:
            return LayerSnapshot.from_layers([layer])
        channels = find_matching_channels(self.all_layers, layer, self.layers)
        shape = get_full_resolution_data(layer).shape
        if self.source and key in _PER_PIXEL_OPTIONS and shape == self.source.layer_stacks[0].data.shape:
            return LayerSnapshot.from_layers(
                channels or [layer] * len(self.layers),
                self.source.layer_stacks[0].axes,
                self.source.channel_dim,
            )
        return LayerSnapshot.from_layers(channels or [layer])


def snapshot_options(
    options: Mapping[str, object], channels: Sequence[Layer], all_layers: Iterable[Layer]
) -> dict[str, object]:
    """Return `options` for a batch of images that have the `channels`, with snapshots in place of layers."""
    converter = _SnapshotConverter(None, channels, list(all_layers))
    return {key: converter.convert(value, key) for key, value in options.items()}


def uses_input_image(value: object) -> bool:
    """Return whether the option `value` is computed from each image of a batch."""
    return isinstance(value, DeferredCall) and any(
        item is Placeholder.INPUT_IMAGE for item in value.arguments
    )


def evaluate_option(value: object, input_image: Stack | None = None) -> Any:
    """Return `value`, recursively, with each `DeferredCall` executed and snapshots replaced by Stacks."""
    if value is Placeholder.INPUT_IMAGE:
        return input_image
    if isinstance(value, LayerSnapshot):
        return value.stack
    if isinstance(value, DeferredCall):
        function = attrgetter(value.function_name)(lowlight)
        arguments, keywords = evaluate_option((value.arguments, value.keywords), input_image)
        result = function(*arguments, **keywords)
        return getattr(result, value.attribute_name) if value.attribute_name else result
    if type(value) is dict:
        return {key: evaluate_option(item, input_image) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(evaluate_option(item, input_image) for item in value)
    return value


def _format_layers(snapshot: LayerSnapshot) -> str:
    layers = [f"viewer.layers[{name!r}]" for name in snapshot.names]
    return layers[0] if len(layers) == 1 else f"[{', '.join(layers)}]"


def _format_as_python(value: object, is_api_argument: bool = False) -> str:
    """Return an expression for `value`. Names and paths are escaped with ``repr``, so they stay literals."""
    if isinstance(value, LayerSnapshot):
        if is_api_argument:
            return f"lowlight.plugin.as_stack({_format_layers(value)}, {value.layer_stacks[0].axes!r})"
        return f"viewer.layers[{value.names[0]!r}]"
    if isinstance(value, Region):
        return f"viewer.layers[{value.name!r}]"
    if isinstance(value, DeferredCall):
        arguments = [_format_as_python(item, True) for item in value.arguments]
        arguments += [f"{key}={_format_as_python(item, True)}" for key, item in value.keywords.items()]
        call = f"ll.{value.function_name}({', '.join(arguments)})"
        return f"{call}.{value.attribute_name}" if value.attribute_name else call
    if isinstance(value, lowlight.NoiseModel):
        return f"ll.NoiseModel.from_dict({value.to_dict()!r})"
    if isinstance(value, list):
        return f"[{', '.join(_format_as_python(item, is_api_argument) for item in value)}]"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{key!r}: {_format_as_python(item, True)}" for key, item in value.items()) + "}"
        )
    return repr(value)
