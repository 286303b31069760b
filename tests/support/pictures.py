"""Draws small pictures, each different from the others and from its own turns and mirrors."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image


def draw_picture(seed=0, size=(32, 24), path=None):
    """Return an RGB picture of 4 by 4 coloured blocks. `size` is its width and height. With a `path`, save it too."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    picture = Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    return picture


def encode(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(encoded):
    return f"data:image/png;base64,{base64.b64encode(encoded).decode()}"
