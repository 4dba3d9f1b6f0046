"""Draw the README's image: python docs/scripts/before_after.py"""

from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import lowlight as ll
from lowlight import figures, samples

CROP_SIZE = 320

cells, stars = samples.cells(), samples.stars()
pairs = [
    (cells, ll.denoise(cells), "denoised", (slice(30, 30 + CROP_SIZE), slice(10, 10 + CROP_SIZE))),
    (
        stars,
        ll.deconvolve(stars, samples.stars_psf()),
        "deconvolved",
        (slice(70, 70 + CROP_SIZE), slice(120, 120 + CROP_SIZE)),
    ),
]
figure = Figure((4 * CROP_SIZE / 100, CROP_SIZE / 100), dpi=100)
axes = iter(figure.subplots(1, 4, gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0}))
for before, after, name, window in pairs:
    limits = (
        figures.compute_display_range(after.data[window])[0] - 1,
        figures.compute_display_range(before.data[window])[1],
    )
    for stack, label in ((before, "raw"), (after, name)):
        ax = next(axes)
        figures.draw_image(ax, stack.data[window], limits=limits)
        ax.text(0.03, 0.03, label, color="white", fontsize=13, transform=ax.transAxes)

canvas = FigureCanvasAgg(figure)
canvas.draw()
image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")
# One colormap fits in a 256-entry palette, which reduces the file to a third of its size.
palette_image = image.quantize(256, Image.Quantize.MAXCOVERAGE)  # median cut merges the darkest levels
palette_image.save(Path(__file__).parents[1] / "images" / "before-after.png", optimize=True)
