"""Refuses PDFs whose content PDFium would leave out without an error. It runs in a worker."""

import ctypes
import io
import math
import re
import resource
import unicodedata
from typing import Any

from pypdfium2 import raw as pdfium

from vlm_server.prompt.media.failures import MediaError

INVISIBLE_MODES = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
INKLESS_CATEGORIES = ("Cc", "Cf", "Cn", "Zl", "Zp", "Zs")
# Peak bytes per pixel of the filters that decode a whole image at once. Others decode row by row.
DECODER_BYTES = {"JPXDecode": 20, "DCTDecode": 10}
FLAT_POINTS = 0.05  # no drawn glyph is this thin
XFA_NOTICE = "If this message is not eventually replaced"
COLLECTION = re.compile(rb"/Collection\s*(<<|\d+ \d+ R)")


def check_document(pdf: Any) -> None:
    """Refuses a dynamic XFA form or a portfolio, whose pages only ask for another viewer."""
    form_type = pdf.get_formtype()
    if form_type == pdfium.FORMTYPE_XFA_FULL or (
        form_type == pdfium.FORMTYPE_XFA_FOREGROUND
        and XFA_NOTICE in pdf[0].get_textpage().get_text_range()
    ):
        raise MediaError("the PDF is a dynamic XFA form, which cannot be drawn; print it to a PDF")
    if pdf.count_attachments():
        # PDFium has no API to read the catalog, so search a saved copy, where it is uncompressed.
        pdf.save(copy := io.BytesIO())
        if COLLECTION.search(copy.getbuffer()):
            raise MediaError("the PDF is a portfolio of attached files; send the files themselves")


def check_images(page: Any) -> None:
    """Refuses an image that the worker lacks the memory to decode. PDFium would leave it out."""
    memory_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
        pixels = math.prod(image.get_px_size())
        needed = pixels * sum(DECODER_BYTES.get(name, 0) for name in image.get_filters())
        if memory_limit != resource.RLIM_INFINITY and needed > memory_limit:
            raise MediaError(f"the PDF's image of {pixels:,} pixels needs too much memory")


def check_glyphs(pdf: Any, index: int) -> None:
    """Refuses visible text whose font is not embedded and whose substitute lacks a glyph.

    This changes the page, so it comes after rendering.
    """
    page = pdf[index]
    if pdfium.FPDFPage_GetAnnotCount(page):
        # Only the page's own content is searched, so form fields and annotations are moved there.
        pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY)
        page = pdf[index]
    fonts = {}  # by the address of the text object
    for item in (each.raw for each in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT])):
        if font := _substituted_font(item):
            fonts[bytes(item)] = font
            _give_width(item)
    if not fonts:
        return
    text = page.get_textpage()
    for position in range(text.count_chars()):
        if font := fonts.get(bytes(pdfium.FPDFText_GetTextObject(text.raw, position))):
            code = pdfium.FPDFText_GetUnicode(text.raw, position)
            if _has_ink(code) and (
                not pdfium.FPDFFont_GetGlyphPath(font, code, 12)
                or _is_blank_ligature(text, position)
            ):
                raise MediaError(
                    f"page {index + 1} has text in the font '{_name(font)}', which is not "
                    "embedded and has no substitute on the server; embed the PDF's fonts"
                )


def _substituted_font(item: Any) -> Any:
    """Returns a text object's font, or None if the text is invisible or the font embedded."""
    font = pdfium.FPDFTextObj_GetFont(item)
    is_invisible = pdfium.FPDFTextObj_GetTextRenderMode(item) in INVISIBLE_MODES
    if is_invisible or pdfium.FPDFFont_GetIsEmbedded(font):
        return None
    size = ctypes.c_size_t()
    pdfium.FPDFFont_GetFontData(font, None, 0, size)
    return font if size.value else None  # a Type 3 font has drawings instead of a font file


def _give_width(item: Any) -> None:
    """Strokes a text object. Text extraction skips one without width, such as a missing glyph."""
    pdfium.FPDFTextObj_SetTextRenderMode(item, pdfium.FPDF_TEXTRENDERMODE_STROKE)
    pdfium.FPDFPageObj_SetStrokeWidth(item, 1)
    pdfium.FPDFPageObj_Transform(item, 1, 0, 0, 1, 0, 0)  # the identity; it recomputes the bounds


def _is_blank_ligature(text: Any, position: int) -> bool:
    """Whether the character at `position` belongs to a ligature whose glyph is missing.

    PDFium gives all of a ligature's letters the same box, which is flat if the glyph is missing.
    """
    left, bottom, right, top = box = text.get_charbox(position)
    is_flat = min(right - left, top - bottom) < FLAT_POINTS
    return is_flat and position > 0 and box == text.get_charbox(position - 1)


def _has_ink(code: int) -> bool:
    return code <= 0x10FFFF and unicodedata.category(chr(code)) not in INKLESS_CATEGORIES


def _name(font: Any) -> str:
    name = ctypes.create_string_buffer(128)
    pdfium.FPDFFont_GetBaseFontName(font, name, len(name))
    return re.sub(r"[^\w ,+-]", "?", name.value.decode("ascii", "replace"))
