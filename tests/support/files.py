"""Writes small videos and PDFs."""

import io

from PIL import Image, ImageDraw


def numbered_frame(number, size=(96, 64)):
    """Draws a frame whose bars spell its number in bits. A white corner shows which way is up."""
    frame = Image.new("RGB", size)
    pen = ImageDraw.Draw(frame)
    pen.rectangle((0, 0, 15, 15), "white")
    for bit in range(12):
        if number >> bit & 1:
            pen.rectangle((8 * bit, 24, 8 * bit + 7, 39), "white")
    return frame


def frame_number(frame):
    return sum((frame.getpixel((8 * bit + 4, 32))[0] > 127) << bit for bit in range(12))


def video_file(
    frames, fps=10, container="mp4", codec="libx264", muxing=None, tags=None, last=None, **options
):
    """Encodes images or av's frames. `last` is the last frame's duration in seconds.

    `muxing` has the container's options, `options` the encoder's, and `tags` its attributes.
    """
    import av  # `make check-device` does without it

    file, packets = io.BytesIO(), []
    with av.open(file, "w", container, container_options=muxing) as output:
        stream = output.add_stream(codec, fps, options=options)
        stream.pix_fmt = {"ffv1": "bgr0", "gif": "gray"}.get(codec, "yuv420p")
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        for number, frame in enumerate(frames):
            if not number:
                stream.width, stream.height = frame.width, frame.height
            is_image = isinstance(frame, Image.Image)
            packets += stream.encode(av.VideoFrame.from_image(frame) if is_image else frame)
        packets += stream.encode()
        if last:
            packets[-1].duration = round(last / packets[-1].time_base)
        output.mux(packets)
    return file.getvalue()


def endless_pdf():
    """Returns a PDF of 2 KB that is very slow to draw: it blends its page 10,000 times."""
    box = "/BBox[0 0 1280 1280]"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 1280 1280]/Contents 4 0 R"
        "/Resources<</XObject<</X 5 0 R>>>>>>",
    ]
    blending = "/ExtGState<</G<</ca 0.5/BM/Hue>>>>"
    for text, uses in (
        ("/X Do " * 100, ""),
        ("/X Do " * 100, "/XObject<</X 6 0 R>>"),
        ("/G gs 1 0 0 rg 0 0 1280 1280 re f", blending),
    ):
        form = f"/Subtype/Form{box}/Resources<<{uses}>>"
        objects.append(f"<<{form}/Length {len(text)}>>stream\n{text}\nendstream")
    return pdf_of(objects)


def pdf(*headings, size=(612, 792), rotate=0):
    """Returns a PDF with each heading as text on a page. Readers rebuild its missing xref table."""
    pages = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(headings)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{pages}]/Count {len(headings)}>>",
    ]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>>>>>"
    for number, heading in enumerate(headings):
        box = f"/MediaBox[0 0 {size[0]} {size[1]}]/Rotate {rotate}"
        objects.append(f"<</Type/Page/Parent 2 0 R{box}{font}/Contents {4 + 2 * number} 0 R>>")
        text = f"BT /F 64 Tf 60 {size[1] - 130} Td ({heading}) Tj ET"
        objects.append(f"<</Length {len(text)}>>stream\n{text}\nendstream")
    return pdf_of(objects)


def pdf_of(objects):
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()
