import io

import numpy as np
import pytest
from PIL import Image, ImageFont
from support.examples import CONFIGS
from support.pages import FONTS, draw_line, draw_page, ocr_models, to_png

import stagewise

CONFIG = CONFIGS / "ocr/pipeline.yaml"


@pytest.fixture(scope="module")
def ocr():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCR_MODELS", str(ocr_models()))
        with stagewise.Pipeline(CONFIG) as pipeline:
            yield pipeline


@pytest.mark.timeout(600)
def test_thirty_pages_read_as_rapidocr_reads_them(ocr):
    from rapidocr import RapidOCR

    settings = {"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": 1}
    reference = RapidOCR(params=settings)
    pages = [draw_page(seed) for seed in range(30)]
    tickets = [ocr.run({"image": page.png}) for page in pages]
    total = equal = placed = turned_and_right = 0
    for page, ticket in zip(pages, tickets, strict=True):
        expected, result = reference(page.png), ocr.get_output(ticket)
        total += max(len(expected.txts), len(result["text"]))
        equal += sum(a == b for a, b in zip(expected.txts, result["text"], strict=False))
        boxes = zip(expected.boxes, result["boxes"], strict=False)
        placed += sum(np.abs(a - b).max() <= 2 for a, b in boxes)
        drawn = zip(page.lines, page.upside_down, strict=True)
        turned_and_right += sum(turned and line in result["text"] for line, turned in drawn)

    turned = sum(sum(page.upside_down) for page in pages)
    print(f"of {total} lines, {equal} read alike and {placed} placed alike")
    print(f"of {turned} upside down, {turned_and_right} read right")
    assert total >= 290
    assert equal >= 0.98 * total
    assert placed >= 0.98 * total
    assert turned_and_right >= 0.7 * turned > 0


@pytest.mark.parametrize("size", [(800, 600), (1, 1), (3, 9000)])
def test_a_blank_page_gives_an_empty_result(ocr, size):
    result = ocr.infer({"image": to_png(Image.new("L", size, "white"))})
    assert {name: array.shape for name, array in result.items()} == {
        "text": (0,),
        "scores": (0,),
        "boxes": (0, 4, 2),
    }


def test_a_corrupt_image_fails_alone(ocr):
    page = draw_page(0, lines=3, upside_down=0)
    images = [page.png, b"not an image", b"", page.png[:200], page.png]
    first, *corrupt, last = [ocr.run({"image": image}) for image in images]
    for ticket in corrupt:
        with pytest.raises(stagewise.RejectedError, match="not an image") as caught:
            ocr.get_output(ticket)
        assert caught.value.module == "load"
    assert list(ocr.get_output(first)["text"]) == page.lines
    assert list(ocr.get_output(last)["text"]) == page.lines


@pytest.mark.parametrize("degrees", [12, 270])
def test_reads_a_slanted_or_vertical_line_from_a_jpeg(ocr, degrees):
    page = Image.new("L", (600, 600), "white")
    page.paste(draw_line("Winter garden 365", ImageFont.truetype(str(FONTS[0]), 32)), (150, 280))
    file = io.BytesIO()
    page.rotate(degrees, Image.Resampling.BICUBIC, fillcolor="white").save(file, "JPEG")
    assert list(ocr.infer({"image": file.getvalue()})["text"]) == ["Winter garden 365"]


def test_the_models_folder_must_be_named(monkeypatch):
    monkeypatch.delenv("OCR_MODELS", raising=False)
    with pytest.raises(stagewise.ConfigError, match="OCR_MODELS"):
        stagewise.Pipeline(CONFIG)
