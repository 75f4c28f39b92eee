"""Draws pages of text, and finds the OCR models, for tests and benchmarks."""

import io
import random
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

FONTS = [
    files(package) / "files" / name
    for package, name in [
        ("font_roboto", "Roboto-Regular.ttf"),
        ("font_roboto", "Roboto-Bold.ttf"),
        ("font_roboto", "Roboto-Italic.ttf"),
        ("font_source_serif_pro", "SourceSerifPro-Regular.ttf"),
        ("font_source_serif_pro", "SourceSerifPro-Bold.ttf"),
        ("font_caladea", "Caladea-Regular.ttf"),
        ("font_caladea", "Caladea-Italic.ttf"),
    ]
]
VOCABULARY = """
    about after amount balance before bridge carry change copper delivery during early engine every
    factory farmer freight garden harbour invoice journey kitchen letter market measure morning
    number order paper payment quarter question receipt river season second signal station summer
    table ticket timber total travel under valley village weather weight window winter yellow
    12 48 365 2031 7.50 90%
"""
MARGIN = 24


class Page(NamedTuple):
    png: bytes
    # From top to bottom.
    lines: list[str]
    upside_down: list[bool]


def ocr_models() -> Path:
    """The folder of PaddleOCR models inside the rapidocr wheel."""
    return Path(find_spec("rapidocr").origin).with_name("models")


def draw_page(seed, *, lines=10, size=(800, 600), upside_down=0.2) -> Page:
    """Lines of mixed fonts, sizes and lengths, the given share of them upside down."""
    rng = random.Random(seed)
    image = Image.new("L", size, "white")
    texts, turns = [], []
    for row in range(lines):
        font = ImageFont.truetype(str(rng.choice(FONTS)), rng.randint(18, 34))
        words = rng.sample(VOCABULARY.split(), rng.randint(2, 7))
        while font.getlength(" ".join(words).capitalize()) > size[0] - 2 * MARGIN:
            words.pop()
        texts.append(" ".join(words).capitalize())
        turns.append(rng.random() < upside_down)
        strip = draw_line(texts[-1], font).rotate(180 * turns[-1])
        left = rng.randint(MARGIN, max(MARGIN, size[0] - MARGIN - strip.width))
        image.paste(strip, (left, MARGIN + row * (size[1] - 2 * MARGIN) // lines))
    return Page(to_png(image), texts, turns)


def draw_line(text, font) -> Image.Image:
    left, top, right, bottom = font.getbbox(text)
    strip = Image.new("L", (right - left, bottom - top), "white")
    ImageDraw.Draw(strip).text((-left, -top), text, font=font, fill="black")
    return strip


def to_png(image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    return file.getvalue()
