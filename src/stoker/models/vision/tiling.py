"""A tiling turns an image into prompt tokens and into tiles, which are the tower's inputs.

It runs in the front process. Sizes are (width, height), as in Pillow. A family's rounding, floating
point included, must be that of transformers' processor, since one pixel's difference resamples the
whole image.
"""

from typing import TYPE_CHECKING, Annotated, Protocol, TypeVar, runtime_checkable

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.models.fields import read_field, without_nulls

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
BoundedCount = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Resampling = Annotated[int, msgspec.Meta(ge=0, le=5)]  # a member of `PIL.Image.Resampling`
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
T = TypeVar("T")


class ResizableImage(Protocol):
    """An image whose header has been read. It is decoded only when it is resized."""

    width: int
    height: int

    def resized(self, size: Size, resample: int) -> "Image": ...


class TextCodec(Protocol):
    """What a tiling needs of the tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def piece(self, token: int) -> str: ...


class Tiling(Protocol):
    token: int  # the placeholder
    marker: str  # what stands for one image in a prompt's text; it holds one placeholder

    def expand(self, size: Size) -> list[int]:
        """Returns the tokens that replace the placeholder, with a run of it for each tile.

        A tile may instead have a run for each of its rows, with one other token between two runs.
        """

    def tiles(self, image: ResizableImage) -> list["Image"]: ...


@runtime_checkable
class OpenerTiling(Tiling, Protocol):
    """Its placeholder is the token that opens an image, and so stays once in the expansion."""

    feature_token: int  # the token of which the expansion has a run for each tile
    margin: str  # line breaks, which go before the opener and after the expansion


def read_processor(files: ModelFiles, schema: type[T]) -> T:
    """Reads the image processor's settings, which are in files beside config.json."""
    try:
        return msgspec.convert(files.image_settings(), schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the image processor's settings beside it: {error}") from None


def stated_token(files: ModelFiles, *fields: str, default: int) -> int:
    """Returns the id in the first of these fields that config.json has, or else the default."""
    stated = without_nulls(files.config)
    field = next((each for each in fields if each in stated), fields[0])
    return int(read_field(stated, field, _TokenId, default))


def token_id(tokenizer: TextCodec, text: str, default: int) -> int:
    """Returns the id of the token that has this text, or the default if none has."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tokens[0] if len(tokens) == 1 else default


def special_token(files: ModelFiles, field: str, usual_text: str, tokenizer: TextCodec) -> int:
    """Returns the id that this field of config.json states, or else that of the usual text."""
    stated = files.config.get(field)
    if type(stated) is int and 0 <= stated < 2**31:
        return stated
    tokens = tokenizer.encode(usual_text, add_special_tokens=False)
    if len(tokens) != 1:
        raise StartupError(f"config.json has no {field}, and the tokenizer has no {usual_text}")
    return tokens[0]
