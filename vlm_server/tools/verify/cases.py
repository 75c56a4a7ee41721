"""The prompts that a model is checked on."""

import base64
import importlib.util
import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from vlm_server.prompt.media.failures import refusing
from vlm_server.prompt.media.images import Picture
from vlm_server.prompt.messages import Chat, Message
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError, StartError

QUESTION = "Où est la gare? Answer in English, and explain how to get there from platform 12."
PASSAGE = (
    "The ferry left the harbour at 6:40, an hour late, with three lorries and a wedding party on "
    "board. Fog hid the island until noon. Then the wind turned north, and the captain chose the "
    "longer way past the lighthouse. Continue this story."
)
VIDEO_FPS = 10


class Case(NamedTuple):
    name: str
    text: str
    files: tuple[bytes, ...] = ()
    # The images have odd sizes, which would be refused if the checkpoint turned do_resize off.
    options: ProcessorOptions = ProcessorOptions(do_resize=True)
    frames: tuple[Image.Image, ...] = ()  # a video's frames; `files` holds them encoded
    in_small_chunks: bool = False  # how the probe prefills it

    def messages(self) -> list[Message]:
        urls = [f"data:image/*;base64,{base64.b64encode(file).decode()}" for file in self.files]
        parts: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        if self.frames:
            parts = [{"type": "video", "video": urls if len(urls) > 1 else urls[0]}]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]

    def chat(self, salt: str | None = None) -> Chat:
        return Chat(self.messages(), media_options=self.options, cache_salt=salt)

    def pictures(self) -> list[Image.Image]:
        return [Picture(file).pixels() for file in self.files]


def builtin_cases(max_images: int) -> list[Case]:
    """Returns the built-in prompts. Image tiling is off, because it would take minutes."""
    cases = [Case("a question", QUESTION), Case("a passage", PASSAGE, in_small_chunks=True)]
    if files := (_draw_sign(413, 237, "HARBOUR"), _draw_sign(190, 335, "EXIT"))[:max_images]:
        untiled = ProcessorOptions(do_image_splitting=False, do_resize=True)
        cases.append(Case("signs", "Describe what you see in detail.", files, untiled))
    return cases


def long_case(tokenizer: Tokenizer, num_tokens: int) -> Case:
    """Returns a prompt whose text has this many tokens, besides those of the chat template."""
    text = " ".join([PASSAGE] * (num_tokens // len(PASSAGE.split()) + 1))
    _, end = tokenizer.encode(text, add_special_tokens=False).offsets[num_tokens - 1]
    return Case("a text longer than the window", text[:end], in_small_chunks=True)


def layout_cases() -> list[Case]:
    """Returns prompts of which only the token ids and pixels are compared; no model runs."""
    sizes = (1023, 611), (45, 70), (97, 900)
    return [
        Case(f"a {w}x{h} picture", "What is this?", (_draw_sign(w, h, "OPEN"),)) for w, h in sizes
    ]


def video_case(frame_count: int) -> Case:
    """Returns a video of a moving ball, as a file, or as frames if PyAV is not installed."""
    frames = tuple(Picture(_draw_sign(150, 85, "GO")).pixels() for _ in range(frame_count))
    for number, frame in enumerate(frames):
        ImageDraw.Draw(frame).circle((7 * number % 150, 60), 12, "green")
    options = ProcessorOptions(do_sample_frames=True, do_resize=True, raw_fps=VIDEO_FPS)
    files = (
        (_encode_lossless(frames),)
        if importlib.util.find_spec("av")
        else tuple(map(_encode_png, frames))
    )
    return Case(f"a video of {frame_count} frames", "What moves?", files, options, frames)


def image_file_case(path: Path) -> Case:
    try:
        case = Case(str(path), "Describe this picture.", (path.expanduser().read_bytes(),))
        with refusing(str(path), "the image"):
            case.pictures()
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    except RequestError as error:
        raise StartError(str(error)) from None
    return case


def _draw_sign(width: int, height: int, word: str) -> bytes:
    """Draws an asymmetric image with edges and noise, on which resize filters differ."""
    rng = np.random.default_rng([width, height])
    blots = Image.fromarray(rng.integers(90, 256, (3, 4, 3), np.uint8)).resize((width, height))
    grain = rng.integers(-12, 12, (height, width, 3))
    image = Image.fromarray((np.asarray(blots) + grain).clip(0, 255).astype(np.uint8))
    pen, unit = ImageDraw.Draw(image), min(width, height) // 8
    pen.ellipse((unit, unit, 3 * unit, 3 * unit), "red")
    pen.rectangle((width - 3 * unit, height - 2 * unit, width - unit, height - unit), "navy")
    pen.text((width / 2, height / 2), word, "black", anchor="mm", font_size=1.5 * unit)
    return _encode_png(image)


def _encode_lossless(frames: tuple[Image.Image, ...]) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", "matroska") as output:
        stream: Any = output.add_stream("ffv1", VIDEO_FPS)
        stream.pix_fmt, (stream.width, stream.height) = "bgr0", frames[0].size
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def _encode_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
