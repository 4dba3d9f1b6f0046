"""What a restoration chose, in a microscopist's or an astronomer's terms. This module does not import Qt."""

import re
from collections.abc import Sequence

from lowlight.api.plan import Plan
from lowlight.core.stack import Stack
from lowlight.core.types import Float32Array
from lowlight.noise.results import OFFSET_UNKNOWN, add_channel_prefix
from lowlight.optics.psf_field import measure_kernel_fwhm
from lowlight.plugin.results import PreparedResult
lazy from lowlight.api.deconvolve import DeconvolutionPlan

# The library's messages name keywords, and a widget's user needs the field.
_ADVICE_BY_KEYWORD = {
    "Pass refine_psf=False": "Clear Refine PSF",
    "mosaic=False restores": "setting Colour mosaic to No restores",
    "psf is 'auto'": "PSF is Automatic",
    "pass a psf, or use denoise": "select another PSF, or use Denoise",
    "pass a psf from from_stars or from_beads": "select Stars in a layer or Beads in a layer",
    "with from_stars or from_beads": "from stars or beads",
    "pass a psf": "select another PSF",
    "pass them by keyword": "select the microscope as the PSF to enter them",
    "pass it by keyword": "select the microscope as the PSF to enter it",
}


def format_sentence(message: str | Exception, channel_names: Sequence[str] = ()) -> str:
    """Capitalise and punctuate a library message, and name its channel. An identifier keeps its case."""
    text = str(message).strip()
    for keyword, advice in _ADVICE_BY_KEYWORD.items():
        text = text.replace(keyword, advice)
    first_word = text.partition(" ")[0]
    if (match := re.match(r"[Cc]hannel (\d+): ", text)) and int(match[1]) < len(channel_names):
        text = f"{channel_names[int(match[1])]}: {text[match.end() :]}"
    elif first_word == "psf":
        text = "PSF" + text[3:]
    elif first_word.rstrip(",").isalpha():
        text = text[:1].upper() + text[1:]
    return text if text.endswith((".", "?", "…")) else f"{text}."


def get_channel_names(result: PreparedResult) -> Sequence[str]:
    """Return the name of each restored channel; none if RGB samples or a mosaic's lattices are restored."""
    names = result.stack.metadata.get("channel_names", ())
    return names if result.plan and len(names) == len(result.plan.noise_models) and all(names) else ()


def describe_result(result: PreparedResult) -> list[str]:
    """Return sentences on what was corrected, on the PSF, and on where the noise came from."""
    plan, noise_notes = result.plan, result.fit.notes if result.fit else ()
    lines = [note for note in result.notes if note not in noise_notes]
    assert plan
    if result.stack.axes != result.request.source.stack.axes:
        lines.append(f"The axes are taken to be {result.stack.axes}, because the PSF is 3-D")
    if result.request.operation == "deconvolve":
        assert isinstance(plan, DeconvolutionPlan)
        lines += _describe_deconvolution(result, plan)
    lines.append(_summarise_noise(result, plan))
    return [format_sentence(line, get_channel_names(result)) for line in _merge_channel_lines(lines, plan)]


def _merge_channel_lines(lines: Sequence[str], plan: Plan) -> list[str]:
    """Replace a line that is repeated for every channel by one line with no channel."""
    texts = [re.sub(r"^[Cc]hannel \d+: ", "", line) for line in lines]
    is_common = [texts.count(text) >= len(plan.noise_models) for text in texts]
    return list(dict.fromkeys(texts[n] if is_common[n] else line for n, line in enumerate(lines)))


def _describe_deconvolution(result: PreparedResult, plan: DeconvolutionPlan) -> list[str]:
    psf, count = result.options["psf"], len(plan.psfs)
    is_measured = isinstance(psf, Stack) and "files" not in psf.metadata
    lines = list(psf.metadata.get("notes", ())) if is_measured else []
    period = plan.mosaic.period if plan.mosaic else 1
    for channel, (kernel, settings) in enumerate(zip(plan.psfs, plan.get_method_settings(), strict=True)):
        text = f"PSF width (FWHM) {_describe_widths(kernel, result.stack, period)}"
        if settings.get("iterations") and settings["name"] != "auto":
            text += f"; {settings['iterations']} iterations"
        lines.append(add_channel_prefix(text, channel, count))
    return lines


def _describe_widths(kernel: Float32Array, image: Stack, period: int) -> str:
    axial_width, *lateral_widths = measure_kernel_fwhm(kernel)
    text = _format_length(period * sum(lateral_widths) / 2, image, "X")
    return f"{text} lateral, {_format_length(axial_width, image, 'Z')} axial" if len(kernel) > 1 else text


def _format_length(pixel_count: float, image: Stack, axis: str) -> str:
    step, unit = image.step(axis), image.units[image.axes.index(axis)]
    if not step or unit not in ("um", "arcsec"):
        return f"{pixel_count:.1f} {'planes' if axis == 'Z' else 'pixels'}"
    length = pixel_count * step
    if unit == "um":
        return f"{1000 * length:.0f} nm" if length < 1 else f"{length:.3g} µm"
    return f"{length:.3g} arcsec"


def _summarise_noise(result: PreparedResult, plan: Plan) -> str:
    if plan.has_variance_map:
        return "The noise is that of the variance layer"
    text = "The noise was estimated from the image" if result.fit else "The noise is as given or stored"
    gains = [f"{1 / model.gain:.3g}" if model and model.gain else "none" for model in plan.noise_models]
    return text if set(gains) == {"none"} else f"{text}: gain {', '.join(gains)} e⁻/ADU"


def describe_noise(result: PreparedResult) -> list[str]:
    """Return sentences on each channel's noise model; none if a variance layer replaced the models."""
    if not (plan := result.plan) or plan.has_variance_map:
        return []
    lines = [
        add_channel_prefix(model.describe(), channel, len(plan.noise_models))
        for channel, model in enumerate(plan.noise_models)
        if model
    ]
    if result.fit:
        lines += result.fit.notes
        if any(channel.offset_source == OFFSET_UNKNOWN for channel in result.fit.channels):
            lines.append("The offset includes the read noise, because one image cannot separate them")
    if header_gain := result.stack.metadata.get("header_gain"):
        lines.append(f"The file's header states {header_gain:.4g} e⁻/ADU")
    return [format_sentence(line, get_channel_names(result)) for line in lines]
