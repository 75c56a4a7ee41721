"""Pictures, and chats in OpenAI's shape."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Returns smooth blots with noise, so that a wrong position or resize filter shows."""
    rng = np.random.default_rng([seed, width, height])
    blots = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    grain = rng.integers(-30, 30, (height, width, 3))
    return Image.fromarray((np.asarray(blots) + grain).clip(0, 255).astype(np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def part(thing):
    """Makes a content part from text, a picture or a file's bytes. A part is returned as it is."""
    if isinstance(thing, Image.Image):
        thing = saved(thing)
    if isinstance(thing, bytes):
        return {"type": "image_url", "image_url": {"url": data_url(thing)}}
    return {"type": "text", "text": thing} if isinstance(thing, str) else thing


def turn(role, *things):
    return {"role": role, "content": [part(thing) for thing in things]}


def user(*things):
    return turn("user", *things)


TEXT = [user("The river runs past the market. Où est le pont? 橋 12345")]
ONE_IMAGE = [user(picture(301, 173), "What is in this picture?")]
MANY_IMAGES = [
    {"role": "system", "content": "Be brief."},
    user("Compare", picture(47, 333), "with", picture(260, 90), picture(31, 29)),
    {"role": "assistant", "content": "The left one is taller."},
    user(picture(47, 333), "And this?"),
]
CHATS = {"text": TEXT, "one image": ONE_IMAGE, "many images": MANY_IMAGES}


def video(data):
    return {"type": "video_url", "video_url": {"url": data_url(data)}}


def document(data):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(data)}}
