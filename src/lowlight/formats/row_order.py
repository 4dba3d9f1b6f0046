"""The direction in which the rows of an image are displayed."""

import re

from lowlight.core.metadata import Metadata

_TOP_DOWN_CARD = re.compile(r"ROWORDER= *' *TOP[-_ ]?DOWN", re.IGNORECASE)


def is_bottom_up(metadata: Metadata) -> bool:
    """Return whether row 0 is displayed at the bottom, as in FITS unless ``ROWORDER = 'TOP-DOWN'``."""
    return "fits_header" in metadata and not _TOP_DOWN_CARD.search(str(metadata["fits_header"]))
