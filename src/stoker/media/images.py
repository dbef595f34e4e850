"""Reading an image: its size from the header, and its pixels only when they are asked for."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from stoker.contract.errors import RequestError, short_repr

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26  # 8,192 squared, which is more than a 64-megapixel camera makes
MAX_SIDE = 2**20  # pixels; resampling needs memory in proportion to the longer side

_RUN_DIGITS = 1 << 18  # of base64 in one call, during which no stream is served
_STRIP_PIXELS = 1 << 20
_LARGE_PIXELS = 1 << 24  # of a photo that is never copied at its full size
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, the member of `PIL.Image.Transpose` that sets it upright.
_UPRIGHTING = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# The turns that make rows of a file's columns, and those that begin with its last row or column.
_SIDEWAYS = "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
_BACKWARDS = "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSVERSE", "ROTATE_90"


class SourceImage:
    """An image as the caller sent it: a file's bytes, or a Pillow image."""

    def __init__(self, source: Any) -> None:
        import PIL.Image

        if not isinstance(source, bytes | PIL.Image.Image):
            raise _bad(f"An image must be a URL or a PIL image, not {type(source).__name__}.")
        self.source = source
        image = self._open()
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise _bad(
                f"An image is {image.width} by {image.height} pixels; the limit is {MAX_PIXELS}."
            )
        if max(image.size) > MAX_SIDE:
            raise _bad(f"An image has a side of {max(image.size)} pixels; the limit is {MAX_SIDE}.")
        try:  # PNG's own `getexif` would decode the pixels to look behind them
            self._turn = _UPRIGHTING.get(PIL.Image.Image.getexif(image).get(_ORIENTATION_TAG, 1))
        except Exception:  # damaged metadata is no reason to refuse sound pixels
            self._turn = None
        self.width, self.height = image.size[::-1] if self._turn in _SIDEWAYS else image.size

    def decode(self) -> "Image":
        """Upright, in 8-bit RGB, on white. Nothing is kept, so many photos cost one's memory."""
        image = self._load()
        return image if self._is_ready(image) else self._converted(image)

    def resized(self, size: tuple[int, int], resample: int) -> "Image":
        """The decoded image at another size. A large one is converted a colour at a time."""
        import PIL.Image

        if self.width * self.height <= _LARGE_PIXELS:
            return self.decode().resize(size, resample)
        image = self._load()
        if self._is_ready(image):
            return image.resize(size, resample)
        planes = [self._converted(image, colour).resize(size, resample) for colour in "RGB"]
        return PIL.Image.merge("RGB", planes)

    def _load(self) -> "Image":
        image = self._open()
        with _as_damage():
            image.load()
        return image

    def _is_ready(self, image: "Image") -> bool:
        return image.mode == "RGB" and not image.has_transparency_data and not self._turn

    def _converted(self, image: "Image", colour: str | None = None) -> "Image":
        """All three colours, or just one. It goes by strips, since each step makes a copy."""
        import PIL.Image

        result = PIL.Image.new("L" if colour else "RGB", (self.width, self.height))
        rows = max(1, _STRIP_PIXELS // self.width)
        for top in range(0, self.height, rows):
            with _as_damage():
                strip = _in_rgb(self._upright_rows(image, top, min(top + rows, self.height)))
            result.paste(strip.getchannel(colour) if colour else strip, (0, top))
        return result

    def _upright_rows(self, image: "Image", start: int, end: int) -> "Image":
        import PIL.Image

        if self._turn in _BACKWARDS:
            start, end = self.height - end, self.height - start
        sideways = self._turn in _SIDEWAYS
        strip = image.crop((start, 0, end, self.width) if sideways else (0, start, self.width, end))
        return strip.transpose(PIL.Image.Transpose[self._turn]) if self._turn else strip

    def _open(self) -> "Image":
        import PIL.Image

        if not isinstance(self.source, bytes):
            return self.source
        warnings.filterwarnings("ignore", module="PIL")  # clients must not fill the log
        try:
            return PIL.Image.open(io.BytesIO(self.source), formats=FORMATS)
        except PIL.Image.DecompressionBombError:
            raise _bad(f"An image has too many pixels; the limit is {MAX_PIXELS}.") from None
        except Exception:
            raise _bad(f"An image is damaged, or is not one of {', '.join(FORMATS)}.") from None


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _bad(f"An image is damaged or cut short: {short_repr(str(error), 100)}.") from None


def _in_rgb(image: "Image") -> "Image":
    import PIL.Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def data_url_bytes(url: str) -> bytes:
    """The declared media type is ignored, as clients often get it wrong."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise _bad("An image's data: URL has no comma before its data.")
    data = unquote_to_bytes(payload)
    if not header.lower().rstrip().endswith(";base64"):
        return data
    try:  # line breaks, missing padding and the URL-safe alphabet all occur
        digits = b"".join(data.split()).rstrip(b"=")
        digits += b"=" * (-len(digits) % 4)
        runs = (digits[at : at + _RUN_DIGITS] for at in range(0, len(digits), _RUN_DIGITS))
        return b"".join(base64.b64decode(run, b"-_", validate=True) for run in runs)
    except ValueError:
        raise _bad("An image's data: URL is not valid base64.") from None


def _bad(message: str) -> RequestError:
    return RequestError(message, "messages")
