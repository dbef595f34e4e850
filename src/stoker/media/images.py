"""Reads an image's size from its header, and decodes its pixels only when they are needed."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.contract.errors import RequestError, short_repr

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26  # 8,192 squared, which is more than a 64-megapixel camera makes
MAX_SIDE = 2**20  # pixels; resampling needs memory in proportion to the longer side

_STRIP_PIXELS = 1 << 20  # in each strip of rows that is converted at once
_LARGE_PIXELS = 1 << 24  # an image with more is never copied in RGB at its full size
_ORIENTATION_TAG = 0x0112
# This maps each EXIF orientation to the member of `PIL.Image.Transpose` that sets it upright.
_TRANSPOSE_OF_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# These make the upright image's rows out of the file's columns.
_SWAPS_AXES = "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
# These make the upright image's first row out of the file's last row or column.
_STARTS_AT_END = "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSVERSE", "ROTATE_90"


class SourceImage:
    """An image as the caller sent it: a file's bytes, or a Pillow image.

    `width` and `height` are those of the upright image. Any fault in it is a `RequestError`.
    """

    def __init__(self, source: Any) -> None:
        import PIL.Image

        if not isinstance(source, bytes | PIL.Image.Image):
            raise _image_error(
                f"An image must be a URL or a PIL image, not {type(source).__name__}."
            )
        self.source = source
        image = self._open()
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise _image_error(
                f"An image is {image.width} by {image.height} pixels; the limit is {MAX_PIXELS}."
            )
        if max(image.size) > MAX_SIDE:
            raise _image_error(
                f"An image has a side of {max(image.size)} pixels; the limit is {MAX_SIDE}."
            )
        try:
            # PNG's own `getexif` would decode the pixels, to look for metadata after them.
            orientation = PIL.Image.Image.getexif(image).get(_ORIENTATION_TAG, 1)
            self._transpose = _TRANSPOSE_OF_ORIENTATION.get(orientation)
        except Exception:  # damaged metadata is no reason to refuse sound pixels
            self._transpose = None
        self.width, self.height = image.size
        if self._transpose in _SWAPS_AXES:
            self.height, self.width = image.size

    def decode(self) -> "Image":
        """Returns the image upright and in 8-bit RGB, with any transparency over white.

        The result is not cached, so a prompt needs the memory of only one decoded image at a time.
        """
        image = self._load()
        return image if self._is_upright_rgb(image) else self._convert(image)

    def resized(self, size: tuple[int, int], resample: int) -> "Image":
        """Returns the decoded image resized. A large one is converted one channel at a time."""
        import PIL.Image

        if self.width * self.height <= _LARGE_PIXELS:
            return self.decode().resize(size, resample)
        image = self._load()
        if self._is_upright_rgb(image):
            return image.resize(size, resample)
        planes = [self._convert(image, channel).resize(size, resample) for channel in "RGB"]
        return PIL.Image.merge("RGB", planes)

    def _load(self) -> "Image":
        image = self._open()
        with _refusing_damaged_data():
            image.load()
        return image

    def _is_upright_rgb(self, image: "Image") -> bool:
        return image.mode == "RGB" and not image.has_transparency_data and not self._transpose

    def _convert(self, image: "Image", channel: str | None = None) -> "Image":
        """Returns the upright RGB image, or one channel of it.

        It works on one strip of rows at a time, since each Pillow operation makes a copy.
        """
        import PIL.Image

        result = PIL.Image.new("L" if channel else "RGB", (self.width, self.height))
        num_rows = max(1, _STRIP_PIXELS // self.width)
        for top in range(0, self.height, num_rows):
            bottom = min(top + num_rows, self.height)
            with _refusing_damaged_data():
                strip = _to_rgb(self._upright_rows(image, top, bottom))
            result.paste(strip.getchannel(channel) if channel else strip, (0, top))
        return result

    def _upright_rows(self, image: "Image", start: int, end: int) -> "Image":
        """Returns these rows of the upright image, without transposing the rest."""
        import PIL.Image

        if self._transpose in _STARTS_AT_END:
            start, end = self.height - end, self.height - start
        if self._transpose in _SWAPS_AXES:
            strip = image.crop((start, 0, end, self.width))
        else:
            strip = image.crop((0, start, self.width, end))
        return strip.transpose(PIL.Image.Transpose[self._transpose]) if self._transpose else strip

    def _open(self) -> "Image":
        import PIL.Image

        if not isinstance(self.source, bytes):
            return self.source
        warnings.filterwarnings("ignore", module="PIL")  # clients must not fill the log
        try:
            return PIL.Image.open(io.BytesIO(self.source), formats=FORMATS)
        except PIL.Image.DecompressionBombError:
            raise _image_error(
                f"An image has too many pixels; the limit is {MAX_PIXELS}."
            ) from None
        except Exception:
            raise _image_error(
                f"An image is damaged, or is not one of {', '.join(FORMATS)}."
            ) from None


@contextlib.contextmanager
def _refusing_damaged_data() -> Iterator[None]:
    """Turns any error in the block into a `RequestError`."""
    try:
        yield
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _image_error(
            f"An image is damaged or cut short: {short_repr(str(error), 100)}."
        ) from None


def _to_rgb(image: "Image") -> "Image":
    import PIL.Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _image_error(message: str) -> RequestError:
    return RequestError(message, "messages")
