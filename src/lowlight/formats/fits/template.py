"""The structure of an input file, which an output repeats around its restored science images."""

from pathlib import Path
from typing import IO, Self

import numpy as np
from astropy.io import fits

from lowlight.formats.fits.checksum import write_header
from lowlight.formats.fits.container import copy_hdu, open_hdus, open_input_file
from lowlight.formats.fits.extensions import classify_extensions, find_error_index
from lowlight.formats.fits.header import create_image_header, get_card_value
from lowlight.formats.input_file import translate_decoding_errors
from lowlight.formats.write_request import WriteRequest

_IDENTITY_KEYWORDS = ("EXTNAME", "EXTVER", "EXTLEVEL", "INHERIT", "SCIDATA", "ERRDATA", "QUALDATA")


class Template:
    """Copies the tables, flags and other HDUs of an input, in their order, between the images of an output.

    The flags and errors of a science image that is not written are omitted with it.
    """

    def __init__(self, path: Path):
        self._file = open_input_file(path)
        with translate_decoding_errors(path):
            self._hdus = open_hdus(self._file)
        self._extensions = classify_extensions(self._hdus)
        self._written_indices: set[int] = set()

    @classmethod
    def from_request(cls, request: WriteRequest) -> Self | None:
        """Return the template of an image that `read_all` returned, if its file still holds that image."""
        files = request.stack.metadata.get("files", ())
        if "fits_layout" not in request.stack.metadata or len(files) != 1 or not Path(files[0]).is_file():
            return None
        template = cls(Path(files[0]))
        return None if template.find_image(request) is None else template

    def find_image(self, request: WriteRequest) -> int | None:
        """Return the index of the science HDU that `request` replaces; None if there is none."""
        metadata = request.stack.metadata
        if "fits_layout" not in metadata or list(metadata.get("files", ())) != [str(self._file.path)]:
            return None
        index = metadata["fits_layout"]["hdu_index"]
        is_available = index < len(self._hdus) and index not in self._written_indices
        is_science = is_available and self._extensions[index].role == "image"
        return index if is_science and sorted(self._hdus[index].shape) == sorted(request.shape) else None

    def start_image(self, handle: IO[bytes], index: int) -> None:
        """Write the HDUs that precede the science image `index`."""
        if index and not handle.tell() and self._extensions[0].role != "other":
            self._written_indices.add(0)
            if self._extensions[0].role == "image":
                write_header(handle, 0, create_image_header((), np.dtype(np.uint8), is_primary=True), 0)
            else:
                copy_hdu(self._file, self._hdus[0], handle)
        self._copy_hdus(handle, index)
        self._written_indices.add(index)

    def start_error_map(self, handle: IO[bytes], science_index: int) -> int | None:
        """Write the HDUs between a science image and its ERR, and return the index of that ERR, if any."""
        index = find_error_index(self._extensions, science_index)
        if index is not None:
            self._written_indices.add(index)
            later_images = (n for n in range(science_index + 1, index) if self._extensions[n].role == "image")
            self._copy_hdus(handle, next(later_images, index))
        return index

    def finish_file(self, handle: IO[bytes]) -> None:
        """Write the remaining HDUs."""
        self._copy_hdus(handle, len(self._hdus))

    def get_identity_cards(self, index: int) -> list[fits.Card]:
        """Return the cards that name the HDU `index`, and that refer to other HDUs."""
        header = self._hdus[index].header
        values = {keyword: get_card_value(header, keyword) for keyword in _IDENTITY_KEYWORDS}
        return [fits.Card(keyword, value) for keyword, value in values.items() if value is not None]

    def create_error_cards(self, science_index: int) -> list[fits.Card]:
        """Return the cards that name a new ERR extension, such that it is grouped with its science image."""
        hdu, extension = self._hdus[science_index], self._extensions[science_index]
        is_only_image = sum(item.role == "image" for item in self._extensions) == 1
        name = "ERR" if is_only_image or not extension.detector else f"{hdu.name}.ERR"
        return [fits.Card("EXTNAME", name), fits.Card("EXTVER", max(hdu.ver, 1))]

    def get_inherited_cards(self, index: int) -> list[fits.Card]:
        """Return the cards that the image `index` has only from a primary header that is copied."""
        if self._extensions[0].role == "image":
            return []
        own_keywords = set(self._hdus[index].header) - {"HISTORY", "COMMENT"}
        return [card for card in self._hdus[0].header.cards if card.keyword not in own_keywords]

    def _copy_hdus(self, handle: IO[bytes], stop_index: int) -> None:
        for index, extension in enumerate(self._extensions[:stop_index]):
            is_required = extension.owner_index is None or extension.owner_index in self._written_indices
            if is_required and index not in self._written_indices:
                copy_hdu(self._file, self._hdus[index], handle)
                self._written_indices.add(index)
