"""The ``info`` command."""

from lowlight.cli.batch import run_jobs
from lowlight.cli.console import Console
from lowlight.cli.options import InputOptions, InputsArgument
from lowlight.cli.summaries import describe_result_settings, format_settings, print_header_gain
from lowlight.core.provenance import Record
lazy from lowlight.api.batch_jobs import Job, plan_batch
lazy from lowlight.core.stack import Stack
lazy from lowlight.formats import contents


def run_info(inputs: InputsArgument, *, input_options: InputOptions, console: Console) -> None:
    """Show the metadata of files, without reading their pixels."""

    def print_metadata(job: Job, stack: Stack) -> None:
        metadata, images = stack.metadata, contents(job.source)
        console.update_result(
            **{key: metadata.get(key) for key in ("channel_names", "optics", "files", "lowlight")},
            scale=stack.scale,
            units=stack.units,
            images=list(map(vars, images)),
        )
        steps = zip(stack.axes, map(stack.step, stack.axes), stack.units, strict=True)
        calibrated_steps = [f"{axis} {step:.4g} {unit}".rstrip() for axis, step, unit in steps if step]
        console.print_field("scale", ", ".join(calibrated_steps) or "uncalibrated")
        if channel_names := metadata.get("channel_names"):
            console.print_field("channels", ", ".join(channel_names))
        if optics := metadata.get("optics"):
            console.print_field("optics", format_settings(optics))
        print_header_gain(console, stack)
        if (file_count := len(metadata.get("files") or ())) > 1:
            console.print_field("files", file_count)
        if len(images) > 1:
            console.print_field("contents", "\n".join([*map(str, images), "select one with --image"]))
        if record := metadata.get("lowlight"):
            console.print_field("history", "\n".join(_format_history(record)))

    jobs = plan_batch(inputs, {}, is_stacked=input_options.stack)
    run_jobs(console, jobs, input_options, print_metadata)


def _format_history(record: Record) -> list[str]:
    """Return one line per operation in a file's `record`, oldest first."""
    previous_lines = _format_history(record["previous"]) if "previous" in record else []
    settings = record.get("settings", {})
    is_restoration = record.get("operation") in ("denoise", "deconvolve")
    method_names = dict.fromkeys(method["name"] for method in settings.get("method", ()) if is_restoration)
    parts = [
        record.get("operation", ""),
        *method_names,
        describe_result_settings(settings)
        if is_restoration
        else format_settings(settings, "method", "noise"),
        "error map" if record.get("quantity") == "std" else "",
    ]
    return [*previous_lines, f"Lowlight {record.get('version')}: {', '.join(filter(None, parts))}"]
