"""Idefics3 and SmolVLM: a SigLIP tower in front of a language model of another family."""

from typing import TYPE_CHECKING, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture, ModelConfig
from stoker.models.fields import Json
from stoker.models.registry import architecture_of_type
from stoker.models.vision.encoder import VisionLinear, work_per_row
from stoker.models.vision.siglip import Siglip, SiglipConfig
from stoker.models.vision.tiling import (
    BoundedCount,
    Resampling,
    ResizableImage,
    Size,
    TextCodec,
    Tiling,
    read_processor,
    special_token,
)
from stoker.models.vision.tower import Normalisation, Patches, Sliced, Tower, stated_vision_fields
from stoker.ops.interface import Array, Ops

if TYPE_CHECKING:
    from PIL.Image import Image

LONGEST_EDGE = 4096  # in pixels, whatever the processor's settings say


def read_language_model(raw: Json) -> ModelConfig:
    model_type = str(raw.get("model_type", "llama"))
    architecture = architecture_of_type(model_type)
    if architecture is None or architecture.vision:
        raise StartupError(f"a language model of type {short_repr(model_type)} is not supported")
    return architecture.read_config(raw)


class Edge(msgspec.Struct, frozen=True):
    longest_edge: BoundedCount


class Processor(Normalisation):
    size: Edge = Edge(1456)  # of the whole image
    max_image_size: Edge = Edge(364)  # of a tile
    image_seq_len: BoundedCount = 169  # tokens per tile
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Resampling = 1


class Idefics3VisionConfig(SiglipConfig, kw_only=True):
    tensor_pattern: ClassVar[str] = r"model\.(vision_model|connector)\..*"

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        processor = read_processor(files, Processor)
        fields = stated_vision_fields(files) | processor.as_fields()
        fields["merge_size"] = files.config.get("scale_factor", 2)
        fields["max_tokens"] = processor.image_seq_len
        config = msgspec.convert(fields, cls, strict=False)
        config.check()
        if processor.max_image_size.longest_edge != config.image_size:
            raise StartupError(
                "the vision tower's image_size is not the processor's max_image_size"
            )
        num_tokens = (config.image_size // (config.patch_size * config.merge_size)) ** 2
        if processor.image_seq_len != num_tokens:
            raise StartupError(f"the processor's image_seq_len is not the tower's {num_tokens}")
        return config

    @staticmethod
    def build_tiling(files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        return GridTiling(files, tokenizer)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return Idefics3Tower(builder, self, text_hidden_size)


class Idefics3Tower:
    """It projects each token's square of patches, side by side, to one embedding."""

    def __init__(self, builder: ManifestBuilder, config: SiglipConfig, outputs: int) -> None:
        self.siglip = Siglip(builder, "model.vision_model", config)
        self.connector = VisionLinear(
            builder,
            {"model.connector.modality_projection.proj": outputs},
            config.hidden_size * config.merge_size**2,
        )

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        x = yield from self.siglip(ops, patches)
        squares = x.reshape(patches.num_tokens, -1)
        out = ops.buffer((patches.num_tokens, self.connector.outputs))
        for run in patches.runs(patches.num_tokens, work_per_row(self.connector)):
            self.connector(ops, squares[run.part], out=out[run.part])
            yield run.work
        return out


class GridTiling:
    """It stretches the image over a grid of square tiles, and adds one tile of the whole image."""

    def __init__(self, files: ModelFiles, tokenizer: TextCodec) -> None:
        self._processor = read_processor(files, Processor)
        self._side = self._processor.max_image_size.longest_edge
        self._covered_side = Idefics3VisionConfig.read(files, text_hidden_size=0).covered_side
        self._tokenizer = tokenizer
        self.token = special_token(files, "image_token_id", "<image>", tokenizer)
        self.marker = tokenizer.piece(self.token)

    def expand(self, size: Size) -> list[int]:
        edge = "<fake_token_around_image>"
        run = self.marker * self._processor.image_seq_len
        columns, rows = self._grid(self._scaled(size))
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        text = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        text += f"{edge}<global-img>{run}{edge}"
        return self._tokenizer.encode(text, add_special_tokens=False)

    def tiles(self, image: ResizableImage) -> list["Image"]:
        side = self._side
        resample = self._processor.resample
        whole = image.resized(self._scaled((image.width, image.height)), resample)
        columns, rows = self._grid(whole.size)
        whole = whole.resize((columns * side, rows * side), resample)
        parts = [self._tile(whole, x * side, y * side) for y in range(rows) for x in range(columns)]
        if len(parts) == 1:
            return parts
        return [*parts, self._tile(whole.resize((side, side), resample), 0, 0)]

    def _tile(self, image: "Image", left: int, top: int) -> "Image":
        return image.crop((left, top, left + self._covered_side, top + self._covered_side))

    def _scaled(self, size: Size) -> Size:
        """Returns the size with the processor's longest edge, and with an even shorter one."""
        if not self._processor.do_resize:
            return size
        longest = self._processor.size.longest_edge
        width, height = (
            side if side == longest else max(1, side + side % 2)
            for side in _with_longest_edge(size, longest)
        )
        if max(width, height) > LONGEST_EDGE:
            width, height = _with_longest_edge((width, height), LONGEST_EDGE)
        return max(1, width), max(1, height)

    def _grid(self, size: Size) -> Size:
        """Returns the numbers of columns and of rows."""
        if not self._processor.do_image_splitting:
            return 1, 1
        width, height = _with_longest_edge(size, -(-max(size) // self._side) * self._side)
        return max(1, -(-width // self._side)), max(1, -(-height // self._side))


def _with_longest_edge(size: Size, longest: int) -> Size:
    aspect = size[0] / size[1]
    return (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)


ARCHITECTURES = [
    Architecture(
        "Idefics3ForConditionalGeneration",
        "idefics3",
        read_language_model,
        may_nest=True,
        vision=Idefics3VisionConfig,
    )
]
