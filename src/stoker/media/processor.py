"""Opens a prompt's images, expands their placeholders, and turns them into tiles."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from stoker.contract.budget import Budget
from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.messages import ImageTile
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.media.fetch import Fetcher
from stoker.media.images import SourceImage
from stoker.media.tiles import TileMaker
from stoker.models.registry import find_architecture
from stoker.models.vision.tiling import OpenerTiling, Tiling
from stoker.tokenizer.tokenizer import Tokenizer


class PlacedImage(NamedTuple):
    """The prompt's positions from `start` up to `end` stand for the image and its separators."""

    image: SourceImage
    start: int
    end: int


class ChatImages(list[SourceImage]):
    """Holds a rendered conversation's images. Its users' text may spell out the placeholder too."""

    def __init__(self) -> None:
        self.placeholders: set[int] = set()  # those that stand for images, counted from 0

    def add(self, image: SourceImage, placeholder: int) -> None:
        self.append(image)
        self.placeholders.add(placeholder)


class ImageProcessor:
    """Every model has one. If the model takes no images, it refuses them and says why."""

    def __init__(self, model: ModelFiles | Path, tokenizer: Tokenizer, settings: Settings) -> None:
        files = ModelFiles.of(model)
        architecture = find_architecture(files.config)
        self._tokenizer = tokenizer
        self._limit = settings.image_limit
        self._fetcher = Fetcher(settings)
        self._tiling: Tiling | None = None
        self.why_no_images: str | None = None  # set if the model has an unusable tower
        vision = architecture.vision if architecture else None
        if files.gguf and files.why_no_images:  # Its config then describes no tower.
            self.turn_off(files.why_no_images)
        elif vision is None or not vision.is_present(files):
            # A text-only export may still state the `model_type` of its source.
            stated_type = str(files.config.get("model_type")).lower()
            model_type = architecture.model_type if architecture else stated_type
            self._refusal = f"Images are not supported for {short_repr(model_type)} models."
        elif settings.language_model_only:
            self._refusal = "Images are turned off: the model was loaded without its vision tower."
        elif files.why_no_images:
            self.turn_off(files.why_no_images)
        else:
            try:
                self._tiling = vision.build_tiling(files, tokenizer)
            except StartupError as error:
                if not vision.is_optional:
                    raise
                self.turn_off(str(error))

    def turn_off(self, reason: str) -> None:
        """Refuses images from now on, since the model's optional tower cannot be used."""
        self._tiling = None
        self.why_no_images = reason
        self._refusal = f"Images are turned off: {reason}."

    @property
    def tiling(self) -> Tiling:
        if self._tiling is None:
            raise RequestError(self._refusal, "messages")
        return self._tiling

    @property
    def placeholder(self) -> str:
        return self._tokenizer.piece(self.tiling.token)

    @cached_property
    def _feature_token(self) -> int:
        """The token at whose positions the tower's features go."""
        tiling = self.tiling
        return tiling.feature_token if isinstance(tiling, OpenerTiling) else tiling.token

    def open(self, sources: Sequence[Any]) -> list[SourceImage]:
        """Reads the headers of a prompt's images, which are URLs or PIL images."""
        if sources and self.tiling and len(sources) > self._limit:
            raise RequestError(
                f"At most {self._limit} image(s) may be provided in one prompt, not "
                f"{len(sources)}. --limit-mm-per-prompt sets the limit.",
                "messages",
            )
        files = self._fetcher.read_all([each for each in sources if isinstance(each, str)])
        return [SourceImage(files[each] if isinstance(each, str) else each) for each in sources]

    def place(
        self, tokens: list[int], images: Sequence[SourceImage], *, may_be_expanded: bool = False
    ) -> tuple[list[int], list[PlacedImage]]:
        """Expands each image's placeholder. Nothing is decoded, so the length is known cheaply.

        `may_be_expanded` says that the caller sent token ids. In a text, a placeholder that is
        known to stand for no image is plain text.
        """
        if self._tiling is None or not (images or self._tiling.token in tokens):
            return tokens, []
        placeholder = self._tiling.token
        if isinstance(images, ChatImages):
            tokens = self._spelt_out(tokens, images.placeholders)
        elif not images and not may_be_expanded:
            tokens = self._spelt_out(tokens, set())
        found = tokens.count(placeholder)
        mismatch = RequestError(
            f"The prompt has {len(images)} image(s) but {found} of the image placeholder "
            f"{short_repr(self._tokenizer.piece(placeholder))}, which may only stand for an image.",
            "prompt",
        )
        expansions = [self._tiling.expand((image.width, image.height)) for image in images]
        is_expanded = found != len(images)
        if isinstance(self._tiling, OpenerTiling):
            is_expanded = is_expanded or (may_be_expanded and self._feature_token in tokens)
            if not is_expanded:
                tokens = self._with_margins(tokens, self._tiling.margin)
        if is_expanded:
            expected = sum(expansion.count(placeholder) for expansion in expansions)
            if not may_be_expanded or found != expected:
                raise mismatch
        tokens = list(tokens)
        placed = []
        end = 0
        for image, expansion in zip(images, expansions, strict=True):
            start = tokens.index(placeholder, end)
            if is_expanded:
                start -= expansion.index(placeholder)
                if start < end or tokens[start : start + len(expansion)] != expansion:
                    raise mismatch
            else:
                tokens[start : start + 1] = expansion
            end = start + len(expansion)
            placed.append(PlacedImage(image, start, end))
        return tokens, placed

    def image_tiles(
        self, tokens: list[int], placed: Sequence[PlacedImage], budget: Budget
    ) -> list[ImageTile]:
        """Decodes and resizes the images, with working memory that is borrowed from `budget`."""
        if not placed:
            return []
        image_tiles = []
        maker = TileMaker(self.tiling, budget)
        for image, start, end in placed:
            runs = []
            position = start
            for token, run in groupby(tokens[start:end]):
                length = len(list(run))
                if token == self._feature_token:
                    runs.append((position, length))
                position += length
            image_tiles += maker.image_tiles(image, runs)
        return image_tiles

    def _with_margins(self, tokens: list[int], margin: str) -> list[int]:
        """Puts line breaks on both sides of each placeholder.

        transformers puts them into the text, where they join any line breaks beside them. So those
        are tokenised again with them.
        """
        placeholder = self.tiling.token
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        result: list[int] = []
        start = 0
        for _ in range(tokens.count(placeholder)):
            place = tokens.index(placeholder, start)
            result += tokens[start:place]
            before = self._leading_line_breaks(reversed(result))
            after = self._leading_line_breaks(islice(tokens, place + 1, None))
            del result[len(result) - len(before) :]
            result += encode("".join(before) + margin)
            result += [placeholder, *encode(margin + "".join(after))]
            start = place + 1 + len(after)
        return result + tokens[start:]

    def _leading_line_breaks(self, tokens: Iterable[int]) -> list[str]:
        """Returns the texts of the first tokens, as far as they hold nothing but line breaks."""
        # An id outside the vocabulary is refused later, and must not reach the tokenizer.
        texts = (self._tokenizer.decode([each]) if 0 <= each < 2**31 else "" for each in tokens)
        return list(takewhile(lambda text: set(text) == {"\n"}, texts))

    def _spelt_out(self, tokens: list[int], kept: set[int]) -> list[int]:
        """Puts ordinary tokens in place of each placeholder whose number is not in `kept`."""
        placeholder = self.tiling.token
        # Its words and its punctuation are tokenised apart, so that they do not match it again.
        spelling = [
            token
            for run in re.findall(r"\w+|\W+", self.placeholder)
            for token in self._tokenizer.encode(run, add_special_tokens=False)
        ]
        spelt: list[int] = []
        start = 0
        for number in range(tokens.count(placeholder)):
            place = tokens.index(placeholder, start)
            spelt += tokens[start:place]
            spelt += [placeholder] if number in kept else spelling
            start = place + 1
        return spelt + tokens[start:]


def narrow_to_whole_images(
    placed: Sequence[PlacedImage], start: int, end: int
) -> tuple[int, int, list[PlacedImage]]:
    """Narrows the positions `start` to `end` until no image is cut, and returns what is left."""
    for each in placed:
        start = each.end if each.start < start < each.end else start
        end = each.start if each.start < end < each.end else end
    inside = [each for each in placed if start <= each.start and each.end <= end]
    return (
        start,
        end,
        [PlacedImage(image, low - start, high - start) for image, low, high in inside],
    )
