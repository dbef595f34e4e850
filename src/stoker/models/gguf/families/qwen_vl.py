"""The language models of Qwen2.5-VL and Qwen3-VL. Qwen2-VL's is converted like the former."""

from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.families.qwen import Qwen2, Qwen3, Qwen3Moe
from stoker.models.gguf.family import GgufFamily

NUM_AXES = 3  # llama.cpp stores a fourth section, which is empty.


class WithMrope(GgufFamily):
    """The sections count only with a vision tower, since all three axes agree for text."""

    mrope_interleaved: ClassVar[bool] = True

    def rope_parameters(self) -> Json:
        return super().rope_parameters() | {
            "mrope_section": self.field("rope.dimension_sections", list[int])[:NUM_AXES],
            "mrope_interleaved": self.mrope_interleaved,
        }


class Qwen25Vl(WithMrope, Qwen2):
    hf_class = "Qwen2_5_VLForConditionalGeneration"
    model_type = "qwen2_5_vl"
    mrope_interleaved = False


class Qwen3Vl(WithMrope, Qwen3):
    hf_class = "Qwen3VLForConditionalGeneration"
    model_type = "qwen3_vl"


class Qwen3VlMoe(WithMrope, Qwen3Moe):
    hf_class = "Qwen3VLMoeForConditionalGeneration"
    model_type = "qwen3_vl_moe"


FAMILIES = {"qwen2vl": Qwen25Vl, "qwen3vl": Qwen3Vl, "qwen3vlmoe": Qwen3VlMoe}
