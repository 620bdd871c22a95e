"""A picture of a search's result: the photo's crop, and a row of crops for each match."""

import contextlib
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from trackcore.arrays import Array
from trackcore.history.search import SearchMatch

_CELL_WIDTH = 104
_CELL_HEIGHT = 192
_MARGIN = 8
_LABEL_HEIGHT = 30
_FONT_SIZE = 16
_MIN_COLUMN_COUNT = 4  # for the labels
_BACKGROUND_COLOUR = (32, 32, 32)


def draw_contact_sheet(crop: Array, matches: Sequence[SearchMatch]) -> Image.Image:
    """`crop` is the RGB image that was searched for. It begins each row, for comparison."""
    column_count = 1 + max([_MIN_COLUMN_COUNT, *(len(match.crops) for match in matches)])
    column_width = _CELL_WIDTH + _MARGIN
    row_height = _LABEL_HEIGHT + _CELL_HEIGHT + _MARGIN
    size = (column_count * column_width + 3 * _MARGIN, max(1, len(matches)) * row_height)
    sheet = Image.new("RGB", size, _BACKGROUND_COLOUR)
    drawing = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    has_several_sites = len({match.site for match in matches}) > 1
    first_left = column_width + 3 * _MARGIN
    for row_index, match in enumerate(matches):
        top = row_index * row_height
        label = f"{row_index + 1}.  person {match.global_id},  score {match.score:.1f}"
        if has_several_sites:
            label += f",  site {match.site!a}"
        drawing.text((_MARGIN, top + _MARGIN), "photo", "white", font)
        drawing.text((first_left, top + _MARGIN), label if match.crops else f"{label},  no crops", "white", font)
        _paste_cell(sheet, Image.fromarray(crop), _MARGIN, top + _LABEL_HEIGHT)
        for column_index, jpeg in enumerate(match.crops):
            # A crop that another program published may be damaged. Its cell stays empty.
            with contextlib.suppress(OSError, Image.DecompressionBombError):
                image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
                _paste_cell(sheet, image, first_left + column_index * column_width, top + _LABEL_HEIGHT)
    return sheet


def _paste_cell(sheet: Image.Image, image: Image.Image, left: int, top: int) -> None:
    scale = min(_CELL_WIDTH / image.width, _CELL_HEIGHT / image.height)
    sheet.paste(image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))), (left, top))
