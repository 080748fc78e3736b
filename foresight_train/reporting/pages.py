"""Render self-contained HTML pages, with their images embedded as data URLs."""

import base64
import io
from mimetypes import guess_type
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

_MAX_IMAGE_SIZE = (640, 360)


def render_page(template: str, package: str | None = None, **values: Any) -> str:
    """Render `template` with `values`, which are HTML-escaped.

    Templates are looked up in the templates/ directory of `package`, then in that of `reporting`.
    """
    loaders = [jinja2.PackageLoader(name) for name in (package, __package__) if name]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(template).render(values)


def encode_data_url(path: Path) -> str:
    """Return the content of the image file at `path` as a data URL."""
    return f"data:{guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def embed_frame(pixels: np.ndarray | None) -> dict[str, Any]:
    """Return the `url`, `width` and `height` that the macros of drawing.html take as an image.

    Args:
        pixels: An RGB image, uint8 of shape (height, width, 3). None gives an empty `url`.
    """
    if pixels is None:
        return {"url": "", "width": 400, "height": 300}
    image = Image.fromarray(pixels)
    image.thumbnail(_MAX_IMAGE_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"url": url, "width": 400, "height": round(400 * image.height / image.width)}
