"""Reading images as a person would see them."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from zoo.files import file_digest, is_file
from zoo.plugins.errors import InputError

if TYPE_CHECKING:  # an install for text alone has no Pillow
    from PIL import Image

MAX_IMAGES = 8
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_BYTES = 64 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
LONGEST_PATH = 1024

Source: TypeAlias = "Path | bytes | Image.Image"


def decode_base64(text: str) -> bytes:
    """Plain base64, or a data URI."""
    body = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode("".join(body.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError(f"{text[:60]!r} is not base64") from None


def as_source(image: Any, folder: Path = Path()) -> Source:
    """Text is a path if such a file exists, and base64 otherwise. A server must decode text itself."""
    if isinstance(image, Path | bytes) or hasattr(image, "getexif"):
        return cast("Source", image)
    if not isinstance(image, str):
        raise InputError(
            f"an image must be a path, bytes, base64 or a PIL image; got a {type(image).__name__}"
        )
    if len(image) <= LONGEST_PATH and is_file(folder / image):
        return folder / image
    try:
        return decode_base64(image)
    except InputError:
        raise InputError(f"the image {image[:200]!r} is neither a file nor base64") from None


def image_digest(source: Source) -> str:
    if isinstance(source, Path):
        _check_file(source)
        return file_digest(source)
    if not isinstance(source, bytes):
        upright = read_image(source)
        source = f"{upright.size}".encode() + upright.tobytes()
    return hashlib.sha256(source).hexdigest()


def _check_file(path: Path) -> None:
    if not is_file(path):
        raise InputError(f"the image {path} is missing")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise InputError(f"the image {path} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")


def read_image(source: Source) -> Image.Image:
    """Upright 8-bit RGB, with anything transparent laid on white."""
    from PIL import Image, ImageOps

    name = f"the image {source}" if isinstance(source, Path) else "the image"
    too_large = f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    if isinstance(source, Path):
        _check_file(source)
        source = source.read_bytes()
    try:
        image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise InputError(too_large)
        return _to_rgb(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} is damaged: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values, where they must be scaled
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def shrink(image: Image.Image, max_pixels: int | None, max_side: int | None = None) -> Image.Image:
    """Fit the long side, then the area, in one resize. Nothing is enlarged."""
    from PIL import Image

    width, height = image.size
    if max_side and max(image.size) > max_side:
        width, height = (max(1, round(side * max_side / max(image.size))) for side in image.size)
    if max_pixels and width * height > max_pixels:
        scale = math.sqrt(max_pixels / (width * height))
        width, height = max(1, int(width * scale)), max(1, int(height * scale))
    return image if (width, height) == image.size else image.resize((width, height), Image.Resampling.BICUBIC)
