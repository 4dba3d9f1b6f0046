"""Summaries of images, noise models and plans, printed as text and added to the JSON result."""

import math
from collections.abc import Mapping, Sequence

from lowlight.cli.console import Console, translate_keywords
from lowlight.core.axes import find_unnamed_axis
lazy from lowlight.api.batch_options import get_explicit_axes
lazy from lowlight.api.plan import Plan
lazy from lowlight.core.stack import Stack
lazy from lowlight.noise.model import NoiseModel
lazy from lowlight.noise.results import OFFSET_UNKNOWN, NoiseFit, add_channel_prefix

# Longer values, such as an encoded dictionary, appear only in the JSON output.
_MAX_SETTING_LENGTH = 40
# The settings of a method that a user can interpret. The others appear only in the JSON output.
_METHOD_SETTING_FORMATS = {
    "iterations": "{} iterations",
    "weight": "regularisation weight {}",
}


def format_shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def format_settings(settings: Mapping[str, object], *excluded_keys: str) -> str:
    """Format `settings` as one line, without `excluded_keys` and values that are None, empty or long."""
    formatted_values = {
        key: format_value(value)
        for key, value in settings.items()
        if value is not None and key not in excluded_keys
    }
    return ", ".join(
        f"{key} {text}" for key, text in formatted_values.items() if 0 < len(text) <= _MAX_SETTING_LENGTH
    )


def format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return "/".join(map(format_value, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def print_image_summary(console: Console, stack: Stack) -> None:
    """Print the shape, dtype, size and axes of `stack`, and the reader's notes."""
    from rich.filesize import decimal

    shape, dtype = tuple(stack.data.shape), stack.data.dtype
    console.update_result(shape=shape, dtype=dtype.name)
    byte_count = math.prod(shape) * dtype.itemsize
    console.print_field("image", f"{format_shape(shape)}, {dtype.name}, {decimal(byte_count)}")
    print_axes(console, stack)
    console.print_warnings(*stack.metadata.get("notes", ()))


def print_axes(console: Console, stack: Stack) -> None:
    axes_source = stack.metadata.get("axes_source", "the file")
    console.update_result(axes=stack.axes, axes_source=axes_source)
    hint = "" if get_explicit_axes(stack) else " (override with --axes)"
    console.print_field("axes", f"{stack.axes}, from {axes_source}{hint}")


def print_header_gain(console: Console, stack: Stack) -> None:
    if gain := stack.metadata.get("header_gain"):
        console.update_result(header_gain=gain)
        console.print_field("header", f"gain {1 / gain:.4g} ADU/e⁻ ({gain:.4g} e⁻/ADU), not used")


def print_noise_fit(console: Console, fit: NoiseFit) -> None:
    console.update_result(fit=fit.to_dict())
    console.print_field("noise", fit.describe())
    console.print_warnings(*fit.warnings)


def print_noise_models(console: Console, models: Sequence[NoiseModel | None], origin: str) -> None:
    lines = [f"{model.describe()} ({origin})" if model else "constant, copied unchanged" for model in models]
    console.print_field("noise", join_channel_lines(lines))


def print_plan_summary(console: Console, plan: Plan) -> None:
    """Print the noise models, methods, tiling, notes and warnings of `plan`."""
    stack, fit = plan.image.stack, plan.fit
    notes = [translate_keywords(note) for note in dict.fromkeys((*plan.notes, *(fit.notes if fit else ())))]
    console.update_result(settings=plan.settings, fit=fit, notes=notes, defects=plan.record.get("defects"))
    if plan.has_variance_map:
        console.print_field("noise", "per-pixel variance")
    else:
        print_noise_models(console, plan.noise_models, "estimated" if fit else "given")
        if fit and any(channel.offset_source == OFFSET_UNKNOWN for channel in fit.channels if channel.model):
            console.print_field("", "the offset includes the read noise term: one image cannot separate them")
    if stack:
        print_header_gain(console, stack)
    method_lines = map(_format_method, plan.get_method_settings(), plan.background_levels, strict=True)
    console.print_field("method", join_channel_lines(list(method_lines)))
    if result_text := describe_result_settings(plan.settings):
        console.print_field("result", result_text)
    device = plan.settings.get("device")
    device_text = f", on {device}" if isinstance(device, str) and device != "auto" else ""
    console.print_field("tiles", f"{plan.tile_count} of {format_shape(plan.chunks)}{device_text}")
    if notes:
        console.print_field("found", "\n".join(notes))
    console.print_warnings(*plan.warnings)
    if stack and not plan.layout.depth_axis:
        _suggest_depth_axis(console, stack, plan.operation)


def describe_result_settings(settings: Mapping[str, object]) -> str:
    """Describe the settings of a restoration that the user changed, and that its result shows."""
    formats = {
        "strength": "strength {}" if settings.get("strength") != 1 else "",
        "target_fwhm": "point sources {} pixels wide",
        "keep_flux": "flux kept within a radius of {} pixels",
        "fill_missing": "missing pixels filled" if settings.get("fill_missing") is True else "",
    }
    return _format_known_settings(settings, formats)


def _format_known_settings(settings: Mapping[str, object], formats: Mapping[str, str]) -> str:
    keys = (key for key, text in formats.items() if text and settings.get(key) is not None)
    return ", ".join(formats[key].format(format_value(settings[key])) for key in keys)


def _suggest_depth_axis(console: Console, stack: Stack, operation: str) -> None:
    # The planes of a FITS cube are normally independent; those of a TIFF without axis metadata rarely are.
    if "fits_header" in stack.metadata or get_explicit_axes(stack):
        return
    unnamed_axis = find_unnamed_axis(stack.axes, stack.data.shape)
    depth_axes = [axis for axis in ("ZT" if operation == "denoise" else "Z") if axis not in stack.axes]
    if not (unnamed_axis and depth_axes):
        return
    flags = " or ".join(f"--axes {stack.axes.replace(unnamed_axis, axis)}" for axis in depth_axes)
    advice = f"or a movie, {flags}" if operation == "denoise" else f"and not a movie, {flags} with a 3-D PSF"
    console.print_warnings(
        f"The planes along {unnamed_axis} are restored independently. "
        f"If they are a volume {advice} gives a better result."
    )


def join_channel_lines(lines: Sequence[str]) -> str:
    """Return one labelled line per channel, or a single line if all `lines` are equal."""
    if len(set(lines)) == 1:
        return lines[0]
    return "\n".join(add_channel_prefix(line, channel, len(lines)) for channel, line in enumerate(lines))


def _format_method(settings: Mapping[str, object], background_level: float | None) -> str:
    parts = [str(settings["name"]), _format_known_settings(settings, _METHOD_SETTING_FORMATS)]
    if background_level is not None:
        parts.append(f"background {background_level:.4g}")
    return ", ".join(filter(None, parts))
