"""Time every feature through every interface and against its fastest peer, and print a Markdown table.

    python benchmarks/everything.py                       # the full table, which takes hours
    python benchmarks/everything.py --only "denoise auto" --sizes plane frames --cap 10
    python benchmarks/everything.py --headline --cap 4 --budget 480
    python benchmarks/everything.py --list

Each measurement runs in a new process. *Cold* is the first call, which includes imports and loading of
compiled kernels; *warm* is the fastest call. A large input is first timed at 1/100 and 1/10 of its size, and
a time marked ~ is extrapolated from those because it would exceed --cap. *Growth* is the time per pixel at
the last size divided by that at the previous size. Peers are timed if they are installed; see peers.py.

Rows are measured size by size. A process is stopped after --timeout, and no process runs beyond --budget.
"""

import argparse
import json
import math
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SIZES = {
    "small": ("YX", (64, 64)),
    "plane": ("YX", (4096, 4096)),
    "volume": ("ZYX", (128, 1024, 1024)),
    "frames": ("QYX", (10_000, 64, 64)),
    "movie": ("TYX", (1000, 512, 512)),
}
INTERFACES = ("numpy", "dask", "cli", "widget", "peer")
# The sizes at which each feature of --headline is timed.
HEADLINE_SIZES = {
    "denoise auto": ("small", "plane", "volume", "frames"),
    "denoise movie": ("movie",),
    "denoise return_std": ("plane",),
    "denoise defects": ("plane",),
    "denoise series": ("plane",),
    "deconvolve auto": ("small", "plane", "volume", "frames"),
    "deconvolve return_std": ("plane",),
    "deconvolve target_fwhm": ("plane",),
    "deconvolve varying psf": ("plane",),
    "deconvolve refined psf": ("plane",),
    "deconvolve far haze": ("volume",),
    "quality denoise": ("plane",),
    "quality deconvolve": ("plane",),
    "psf estimate": ("plane",),
}


class Measurement(NamedTuple):
    pixel_count: int
    cold_seconds: float
    warm_seconds: float
    peak_megabytes: float

    @property
    def seconds_per_pixel(self):
        return self.warm_seconds / self.pixel_count


def get_scaled_shapes(size_name):
    """Return shapes with 1/100, 1/10 and all of the pixels of `size_name`; one shape for "small"."""
    axes, shape = SIZES[size_name]
    if size_name == "small":
        return [shape]
    if axes == "QYX":
        return [(shape[0] // divisor, *shape[1:]) for divisor in (100, 10, 1)]
    return [(*shape[:-2], *[round(shape[-1] / math.sqrt(divisor))] * 2) for divisor in (100, 10, 1)]


def run_measurement(feature_name, interface, axes, shape, directory):
    """In the child process, print a `Measurement` as JSON, or nothing if the feature lacks `interface`."""
    from features import FEATURES
    from input_files import InputFiles

    function = FEATURES[feature_name].create_callable(
        interface, InputFiles(axes, tuple(shape), Path(directory))
    )
    if function is None:
        return
    durations = []
    while len(durations) < 4 and (len(durations) < 2 or sum(durations) < 2) and sum(durations) < 10:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    process_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    peak_kilobytes = max(process_kilobytes, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    measurement = Measurement(math.prod(shape), durations[0], min(durations), peak_kilobytes / 1024)
    print(json.dumps(measurement._asdict()))


def extrapolate_seconds(measurements, shape):
    """Predict the warm time at `shape` linearly from the last two `measurements`."""
    previous, last = [Measurement(0, 0, 0, 0), *measurements][-2:]
    slope = (last.warm_seconds - previous.warm_seconds) / (last.pixel_count - previous.pixel_count)
    return last.warm_seconds + max(slope, 0.5 * last.seconds_per_pixel) * (
        math.prod(shape) - last.pixel_count
    )


def run_child(job, timeout):
    """Return the completed process that measures `job`, or None if it was stopped after `timeout` seconds."""
    command = [sys.executable, __file__, "--child", json.dumps(job)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # The process group includes the command line or peer that the child starts.
    with subprocess.Popen(command, **pipes, text=True, process_group=0) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def measure_table_cell(feature_name, interface, size_name, args, directory):
    """Return the text of one table cell: warm seconds, cold seconds, peak memory and growth."""
    from features import FEATURES
    from input_files import InputFiles

    axes, shapes, measurements = SIZES[size_name][0], get_scaled_shapes(size_name), []
    for shape in shapes:
        timeout, process = min(args.timeout, args.deadline - time.monotonic()), None
        # The second size is allowed more time, because an extrapolation from the first alone is poor.
        time_limit = args.cap * (1 if len(measurements) > 1 else 4)
        if timeout > 0 and not (measurements and extrapolate_seconds(measurements, shape) > time_limit):
            InputFiles(axes, shape, Path(directory)).write_files(FEATURES[feature_name].file_names)
            process = run_child([feature_name, interface, axes, shape, directory], timeout)
        if process is None and measurements:
            return f"~{extrapolate_seconds(measurements, shapes[-1]):.3g} s"
        if process is None:
            return "timed out" if timeout == args.timeout else "not run"
        if process.returncode:
            last_line = (process.stderr.strip() or f"exit status {process.returncode}").splitlines()[-1]
            return f"failed: {last_line[:120]}"
        if not process.stdout.strip().endswith("}"):
            return ""
        measurements.append(Measurement(**json.loads(process.stdout.splitlines()[-1])))
    last = measurements[-1]
    text = f"{last.warm_seconds:.3g} s ({last.cold_seconds:.3g}), {last.peak_megabytes:.0f} MB"
    if len(measurements) > 1:
        text += f", ×{last.seconds_per_pixel / measurements[-2].seconds_per_pixel:.2f}"
    return text


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="regular expression that selects features by name")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, help="by default all")
    parser.add_argument("--headline", action="store_true", help="only the main features, through numpy")
    parser.add_argument("--list", action="store_true", help="print the selected rows, and measure nothing")
    parser.add_argument("--budget", type=float, default=math.inf, help="maximum seconds for the whole table")
    parser.add_argument("--timeout", type=float, default=600, help="maximum seconds per process")
    parser.add_argument("--cap", type=float, default=60, help="maximum predicted seconds per call")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_measurement(*json.loads(args.child))
        return
    from features import FEATURES

    rows = [
        (name, size_name)
        for size_name in args.sizes
        for name, feature in FEATURES.items()
        if re.search(args.only, name)
        and size_name in (HEADLINE_SIZES.get(name, ()) if args.headline else feature.sizes)
    ]
    if not rows:
        parser.error(f"--only {args.only!r} selects no feature at --sizes {' '.join(args.sizes)}; see --list")
    if args.list:
        print("\n".join(f"{name}: {size_name}" for name, size_name in rows))
        return
    interfaces = args.interfaces or (("numpy",) if args.headline else INTERFACES)
    args.deadline = time.monotonic() + args.budget
    print("Warm seconds (cold), peak memory, growth.\n")
    print("| Feature | Size |", " | ".join(interfaces), "|\n|---|---|" + "---|" * len(interfaces))
    with tempfile.TemporaryDirectory() as directory:
        for name, size_name in rows:
            cells = (
                measure_table_cell(name, interface, size_name, args, directory) for interface in interfaces
            )
            print(f"| {name} | {size_name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
