"""Decodes a picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from plait.errors import Refusal, first_line
from plait.limits import IMAGE_PIXELS

# Pillow knows more, but would run Ghostscript for some, and take any bytes for others.
_FORMATS = {"JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM"}
_CONVERT = "Convert it to PNG or JPEG"
# These signatures only choose the message of a refusal.
_NO_PICTURE = {
    rb"\Z": "is empty. Copy or download it again",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the picture with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "is a web page, as a failed download leaves one. "
    "Download the picture again",
    rb"(?s)(\xef\xbb\xbf)?\s*(<.*)?<svg": f"is an SVG drawing, which has no pixels. {_CONVERT}",
    rb"%PDF": "is a PDF. Save each page as PNG or JPEG",
    rb"(?s).{4}ftyp(hei|hev|m[is]f1)": f"is in the HEIC format, which plait doesn't read. {_CONVERT}",
    rb"(?s)RIFF.{4}WAVE|ID3|fLaC|OggS|.{4}ftypM4A": "is audio, which plait doesn't train on. Remove it",
    rb"(?s).{4}ftyp(?!avi)|\x1aE\xdf\xa3|RIFF.{4}AVI": "is a video, which plait doesn't train on. "
    "Save some of its frames as pictures",
    rb"\xff\xd8|\x89PNG|GIF8|RIFF|II\*\0|MM\0\*": "is cut short or damaged. Copy or download it again",
    rb"": f"is no picture, or in a format that plait doesn't read. {_CONVERT}",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5


def measure(encoded: bytes, name: str) -> tuple[int, int]:
    """Return the upright width and height. The picture is decoded, since only that shows most damage."""
    with warnings.catch_warnings(action="ignore"), _opened(encoded, name) as image:
        whole = image.size
        is_draft = image.draft("L", (1, 1))  # a JPEG is read to its end, but at an eighth of its size
        image.load()
        width, height = whole if is_draft else image.size
        return (height, width) if _orientation(image) >= _FIRST_SIDEWAYS else (width, height)


def decode(encoded: bytes, name: str) -> Image.Image:
    """Of an animation or a file with several pages, this is the first frame."""
    with _opened(encoded, name) as image:
        image.load()
        turn = _TO_UPRIGHT.get(_orientation(image))
        rgb = _to_rgb(image)
    rgb.info.clear()  # or a processor might turn it again
    return rgb if turn is None else rgb.transpose(turn)


def is_picture(encoded: bytes) -> bool:
    """Judge by the first bytes, so that a picture which is damaged or too large counts too."""
    Image.init()
    tests = (accepts for name, (_, accepts) in Image.OPEN.items() if name in _FORMATS and accepts)
    return any(accepts(encoded[:16]) for accepts in tests)


@contextmanager
def _opened(encoded: bytes, name: str) -> Iterator[Image.Image]:
    too_large = f"more than the limit of {IMAGE_PIXELS:,} pixels. Scale it down."
    formats = sorted(_FORMATS.intersection(Image.registered_extensions().values()))
    try:
        with Image.open(io.BytesIO(encoded), formats=formats) as image:
            if image.width * image.height > IMAGE_PIXELS:
                raise Refusal(f"the image {name} is {image.width} x {image.height}, which is {too_large}")
            yield image
    except (Refusal, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Refusal(f"the image {name} has {too_large}") from None
    except Image.UnidentifiedImageError:
        cause = next(cause for pattern, cause in _NO_PICTURE.items() if re.match(pattern, encoded[:1024]))
        raise Refusal(f"the image {name} {cause}.") from None
    except Exception as error:  # the decoders raise all kinds
        raise Refusal(
            f"the image {name} is cut short or damaged ({first_line(error)}). Copy or download it again."
        ) from None


def _orientation(loaded: Image.Image) -> int:
    """Ask only after loading: a PNG may say it at its end, and Pillow turns a TIFF itself."""
    try:
        orientation = loaded.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose EXIF is damaged
        return 1
    return int(orientation) if orientation in _TO_UPRIGHT else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, rgba = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(rgba, mask=rgba)
    return white


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255. Files of 32 bits don't say what white is, so their values must tell."""
    values = np.nan_to_num(np.array(grey, np.float32), copy=False, posinf=0, neginf=0)
    is_clear = values == grey.info.get("transparency", np.nan)
    whites = (65535,) if grey.mode.startswith("I;16") or grey.format != "TIFF" else (1, 255, 65535)
    black, brightest = min(0, values.min()), values.max()
    values -= black
    values *= 255 / (next((white for white in whites if brightest <= white), brightest) - black)
    values[is_clear] = 255
    return Image.fromarray(values.round(out=values).astype(np.uint8))
