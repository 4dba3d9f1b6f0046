"""The per-pixel inputs of a restoration: masks, backgrounds and variances."""

from collections.abc import Sequence
from pathlib import Path

from lowlight.cli.console import Console
lazy from lowlight.api.batch import BatchImage
lazy from lowlight.core.stack import ImageLike
lazy from lowlight.formats import get_image_suffix, read_variance
lazy from lowlight.formats.variance_reading import read_variance_maps

_CONVERSIONS = {
    1: "variances",
    2: "errors, which are squared",
    -1: "weights, which are inverted",
    -2: "inverse errors, which are inverted and squared",
}


def select_for_image[T](items: Sequence[T], image: BatchImage, flag: str) -> T:
    """Return the item for `image`, from a file that holds one for all images or one for each."""
    if len(items) not in (1, image.count):
        raise ValueError(
            f"{flag} holds {len(items)} images, but {image.count} of {image.job.source} are restored; "
            "pass a file with one image, or with one for each"
        )
    return items[image.index if len(items) > 1 else 0]


class VarianceProvider:
    """Supplies the variance of each image from ``--variance``: a file, or an extension's name."""

    def __init__(self, name: str):
        self._name = name
        is_file = bool(get_image_suffix(name)) or Path(name).exists()
        self._maps = read_variance_maps(name) if is_file else None

    def resolve_variance(self, console: Console, image: BatchImage) -> ImageLike:
        if self._maps is None:
            return read_variance(image.job.source, image.stack.metadata["image_index"], self._name)
        variance, exponent = select_for_image(self._maps, image, "--variance")
        console.print_field("variance", f"{self._name} holds {_CONVERSIONS[exponent]}")
        return variance
