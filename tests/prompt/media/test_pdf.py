import operator
from functools import partial

import numpy as np
import pytest

from chats import data_url, document, picture, saved, user
from files import pdf, pdf_of
from rig import Prompts
from vlm_server.prompt.media import pdf as reader
from vlm_server.prompt.media.isolation import call_in_new_worker
from vlm_server.types.errors import RequestError

pages = partial(reader.pages, call=operator.call)
LOCK = b"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%b)/U(%b)>>" % ((b"x" * 32,) * 2)
XFA = "/AcroForm<</Fields[]/XFA[]>>"
DYNAMIC_FORM = XFA + "/NeedsRendering true"
ATTACHMENT = "/Names<</EmbeddedFiles<</Names[(a)<</Type/Filespec/F(a.xml)>>]>>>>"
# No machine has a font for a character of the private use area.
UNKNOWN_GLYPH = "<</Type/Font/Subtype/Type1/BaseFont/Rare/Encoding<</Differences[65/uniEE42]>>>>"
UNKNOWN_CODES = (
    "<</Type/Font/Subtype/Type0/BaseFont/Rare/Encoding/Identity-H/DescendantFonts[<</Type/Font"
    "/Subtype/CIDFontType2/BaseFont/Rare/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)>>>>]>>"
)
DRAWN_GLYPH = (
    "<</Type/Font/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/FirstChar 65/LastChar 65"
    "/Widths[1]/Encoding<</Differences[65/A]>>/CharProcs<</A 5 0 R>>>>"
)


def with_catalog(entries, heading="One"):
    data = pdf(heading, size=(2000, 200))
    return data.replace(b"/Catalog", f"/Catalog{entries}".encode())


def text_page(font, text, is_annotation=False):
    content = f"BT /F 20 Tf 9 9 Td {text} Tj ET"
    resources = f"/Resources<</Font<</F {font}>>>>"
    annotation = "/Annots[<</Subtype/FreeText/F 4/Rect[0 0 99 99]/AP<</N 4 0 R>>>>]"
    shown = annotation if is_annotation else f"/Contents 4 0 R{resources}"
    form = f"/Subtype/Form/BBox[0 0 99 99]{resources}"
    square = "1 0 d0 0 0 1 1 re f"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]{shown}>>",
        f"<<{form}/Length {len(content)}>>stream\n{content}\nendstream",
        f"<</Length {len(square)}>>stream\n{square}\nendstream",
    ]
    return pages(pdf_of(objects), 1)[0]


def test_each_page_is_an_image(qwen):
    prompts, data = Prompts(qwen), pdf("One", "Two", "Three")
    ours = prompts.build([user("Read", document(data), picture(64, 64))])
    right = prompts.build(
        [user("Read", *(page.pixels() for page in pages(data, 9)), picture(64, 64))]
    )
    assert (ours.token_ids.tolist(), ours.spans) == (right.token_ids.tolist(), right.spans)
    assert len({span.digest for span in ours.spans}) == 4


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, (1224, 1584)), ({"rotate": 90}, (1584, 1224)), ({"size": (200, 6000)}, (400, 12000))],
)
def test_a_pages_size(options, size):
    (page,) = pages(pdf("One", **options), 1)
    assert page.size == page.pixels().size == size
    assert page.pixels().getpixel((0, 0)) == (255, 255, 255)


def test_every_spelling_is_the_same_document(qwen):
    prompts, data = Prompts(qwen), pdf("One", size=(200, 200))
    bare = data_url(data).partition(",")[2]
    for part in (
        {"type": "file", "file": {"file_data": bare}},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(data)},
        {"type": "input_file", "file_url": data_url(data)},
        {"type": "document", "source": {"type": "base64", "data": bare}},
    ):
        assert prompts.build([user(part)]).spans == prompts.build([user(document(data))]).spans


def test_what_was_typed_into_a_form_is_shown():
    field = b"9 0 obj\n<</Subtype/Widget/FT/Tx/T(name)/V(Ada)/F 4/Rect[9 9 300 90]>>\nendobj\n"
    form = b"/AcroForm<</Fields[9 0 R]/NeedAppearances true/DA(/Helv 40 Tf 0 g)>>"
    data = pdf("").replace(b"/Catalog", b"/Catalog" + form).replace(b"trailer", field + b"trailer")
    (page,) = pages(data.replace(b"/Parent", b"/Annots[9 0 R]/Parent"), 1)
    assert page.pixels().convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize("is_annotation", [False, True])
@pytest.mark.parametrize(
    ("font", "text"),
    [(UNKNOWN_GLYPH, "(bAd)"), (UNKNOWN_GLYPH, "(b) Tj (A)"), (UNKNOWN_CODES, "<0024>")],
)
def test_text_without_a_font_is_refused(font, text, is_annotation):
    with pytest.raises(ValueError, match="page 1 has text in the font 'Rare'"):
        text_page(font, text, is_annotation).pixels()


@pytest.mark.parametrize(
    ("font", "text"),
    [(UNKNOWN_GLYPH, "(b c\\t)"), (UNKNOWN_GLYPH, "(b) Tj 3 Tr (A)"), (DRAWN_GLYPH, "(A)")],
    ids=["substituted", "invisible", "type 3"],
)
def test_text_that_needs_no_other_font_is_drawn(font, text):
    assert text_page(font, text).pixels().convert("L").getextrema()[0] < 99


@pytest.mark.parametrize("text", ["(oAe)", "(A)"])
@pytest.mark.parametrize("ligature", ["fi", "ff", "ffi", "ffl"])
def test_a_ligature_is_drawn_or_refused(ligature, text):
    def drawn(glyph):
        font = f"<</Type/Font/Subtype/Type1/BaseFont/Times-Roman/Encoding<</Differences[65/{glyph}]"
        widths = f"/FirstChar 65/LastChar 111/Widths[{'600 ' * 47}]"
        return text_page(f"{font}>>{widths}>>", text).pixels()

    try:
        outcome = "blank" if drawn(ligature) == drawn("space") else "drawn"
    except ValueError as error:
        outcome = "refused" if "has text in the font" in str(error) else error
    assert outcome == "drawn" or (outcome == "refused" and ligature != "fi")


@pytest.mark.parametrize("entries", [XFA, ATTACHMENT])
def test_a_static_form_or_an_attachment_is_no_obstacle(entries):
    assert pages(with_catalog(entries), 1)[0].pixels() == pages(with_catalog(""), 1)[0].pixels()


@pytest.mark.parametrize("lead", [b"BMW notice\n", b"\0\xff" * 64, b"<b>Warning</b>\n" * 200])
def test_stray_bytes_may_come_first(lead):
    assert reader.is_pdf(lead + pdf("One"))
    assert pages(lead + pdf("One"), 1)[0].pixels() == pages(pdf("One"), 1)[0].pixels()


@pytest.mark.parametrize("kind", ["JPEG", "GIF", "TIFF"])
def test_an_image_may_mention_a_pdf(kind):
    data = saved(picture(9, 9), kind, comment=b"%PDF-1.4", description="%PDF-1.4")
    assert b"%PDF-" in data
    assert not reader.is_pdf(data)


@pytest.mark.parametrize("size", [(600, 9000), (9000, 600), (14400, 14400)])
def test_a_large_page_is_laid_out_as_its_screenshot(qwen, size):
    prompts = Prompts(qwen)
    (item,) = prompts.tokenize([user(document(pdf("One", size=size)))]).media_items
    geometry = prompts.deployment.architecture.geometry
    assert item.layout == geometry.layout(2 * size[0], 2 * size[1])
    assert item.source_pixels >= np.prod(item.layout.size)
    assert item.decode_bytes < 256 << 20


@pytest.mark.parametrize("rotate", [0, 90])
def test_a_tiling_model_gets_a_long_page_in_pieces(smolvlm, rotate):
    data = pdf("One", size=(300, 9000), rotate=rotate)
    items = Prompts(smolvlm).tokenize([user(document(data))]).media_items
    length = max(600, *items[0].layout.size)
    assert len(items) == np.ceil(9000 / length) > 1
    has_ink = [[*f.views()][-1][0].getextrema()[0][0] < 200 for f in items]
    assert has_ink[:: -1 if rotate else 1] == [True] + [False] * (len(items) - 1)
    with pytest.raises(RequestError, match=r"long pages make .* at most 2 more images fit"):
        Prompts(smolvlm, limit_mm_per_prompt={"image": 2}).tokenize([user(document(data))])


def test_an_image_that_the_worker_cannot_hold_is_not_left_out():
    scan = saved(picture(16, 16), "PDF").replace(b"/Width 16", b"/Width 60000")
    scan = scan.replace(b"/Height 16", b"/Height 60000")
    with pytest.raises(ValueError, match="3,600,000,000 pixels needs too much memory"):
        reader.pages(scan, 1, call_in_new_worker)[0].pixels()


def test_the_bytes_decide_what_a_file_is(qwen):
    prompts, png = Prompts(qwen), saved(picture(64, 64))
    for data in png, pdf("One"):
        assert prompts.build([user(document(data))]).spans == prompts.build([user(data)]).spans


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([document(pdf(*"abc")), picture(9, 9)], "3 pages, and at most 2 more"),
        ([document(b"%PDF-1.7 and no more")], "the file cannot be read"),
        ([document(pdf("One").replace(b"trailer<<", b"trailer<<" + LOCK))], "password"),
        ([document(with_catalog(DYNAMIC_FORM))], "XFA form"),
        ([document(with_catalog(XFA, "If this message is not eventually replaced"))], "XFA form"),
        ([document(with_catalog(f"/Collection<</View/D>>{ATTACHMENT}"))], "portfolio"),
        ([document(b"PK\3\4" + pdf("One"))], "the file is not a PDF"),
        ([document(b"A letter")], "the file is not a PDF"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "ids are not looked up"),
    ],
)
def test_refusals(qwen, parts, cause):
    with pytest.raises(RequestError, match=rf"content\[0\]: .*{cause}"):
        Prompts(qwen, limit_mm_per_prompt={"image": 3}).tokenize([user(*parts)])
