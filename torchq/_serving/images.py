"""Takes the images out of a chat's messages. transformers would fetch a URL, or open a path."""

import base64
import io
from typing import Any

from PIL import Image, ImageOps

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_MOST_IMAGES, _MOST_PIXELS = 16, 50_000_000


def images_in(messages: list[dict[str, Any]], *, takes_images: bool) -> list[Image.Image]:
    """Refuses any other part but text, which transformers would drop or fetch."""
    contents = (each["content"] for each in messages if isinstance(each.get("content"), list))
    parts = [part for content in contents for part in content if part["type"] != "text"]
    for part in parts:
        if part["type"] != "image_url" or not takes_images:
            raise ValueError(f"this model takes no message part of the type {part['type']!a:.50}")
    if len(parts) > _MOST_IMAGES:
        raise ValueError(f"a request may have {_MOST_IMAGES} images, but this has {len(parts)}")
    try:
        opened = [_opened(part["image_url"]["url"]) for part in parts]
        if sum(each.width * each.height for each in opened) > _MOST_PIXELS:
            raise ValueError(f"a request's images may have {_MOST_PIXELS:,} pixels in all")
        return [ImageOps.exif_transpose(each).convert("RGB") for each in opened]
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"an image can't be read as {', '.join(_FORMATS)}: {error}") from None


def _opened(url: str) -> Image.Image:
    heading, _, data = url.partition(";base64,")
    if not (heading.startswith("data:") and data):
        raise ValueError(
            "an image must be a data: URL in base64; this server fetches and opens none"
        )
    return Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)
