"""Makes a transformers model whose attention layers call our function. No remote code is run."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles

# It takes a layer's queries, keys and values as [1, heads, rows, width], and transformers' other
# arguments by name. It returns [1, rows, heads, value width].
Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

_names = (f"stoker_{number}" for number in itertools.count())


def read_hf_config(files: ModelFiles) -> Any:
    model_type = str(files.config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"transformers {transformers.__version__} does not know the model type "
            f"{short_repr(model_type)}, and code in a model's repository is never run"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(
        _without_implementations(files.config)
    )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError(f"transformers has no causal language model of the type {model_type}")
    return config


def _without_implementations(fields: dict[str, Any]) -> dict[str, Any]:
    """A field such as `attn_implementation` can name a kernel on the Hub, which is remote code."""
    return {
        name: _without_implementations(value) if isinstance(value, dict) else copy.deepcopy(value)
        for name, value in fields.items()
        if "_implementation" not in name
    }


class CausalLm:
    """Splits a model's forward pass into the decoder, and the head that follows it."""

    def __init__(self, hf_config: Any, dtype: torch.dtype, files: ModelFiles | None = None) -> None:
        """Without `files`, the model is on the meta device, where tensors have only shapes."""
        self.attend: Attend
        name = next(_names)
        transformers.AttentionInterface.register(name, self._attend)
        # In place of a mask, a layer gets the function that says which positions it sees.
        transformers.AttentionMaskInterface.register(name, lambda **named: named["mask_function"])
        hf_config = copy.deepcopy(hf_config)
        if files is None:
            self.module = _empty_model(hf_config, dtype, name)
        else:
            self.module = _loaded_model(hf_config, dtype, name, files)
        self._decoder = self.module.eval().get_decoder()
        self._decoder_output: Any = None

    @torch.no_grad()
    def hidden_states(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns [rows, width]. All rows go in as one sequence, and `attend` keeps them apart."""
        self._decoder_output = self._decoder(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=torch.ones_like(tokens[None]),
            use_cache=False,
        )
        hidden: Tensor = self._decoder_output.last_hidden_state
        return hidden[0]

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the model with its decoder's result given, since a head may scale or cap logits."""
        output = type(self._decoder_output)(last_hidden_state=hidden[None].to(self.module.dtype))
        tokens = torch.zeros((1, len(hidden)), dtype=torch.int64, device=hidden.device)
        self._decoder.forward = lambda *arguments, **named: output
        try:
            logits: Tensor = self.module(input_ids=tokens, use_cache=False).logits
        finally:
            del self._decoder.forward
        return logits[0]

    def _attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **named: Any,
    ) -> tuple[Tensor, None]:
        return self.attend(query, key, value, named | {"mask": attention_mask}), None


def _empty_model(hf_config: Any, dtype: torch.dtype, attention: str) -> Any:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]
    if not model_class.is_backend_compatible():
        raise StartupError(f"{model_class.__name__} does not use transformers' attention interface")
    with torch.device("meta"):
        # This way of computing experts reads no value, which a meta tensor does not have.
        return transformers.AutoModelForCausalLM.from_config(
            hf_config,
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="batched_mm",
            trust_remote_code=False,
        )


def _loaded_model(hf_config: Any, dtype: torch.dtype, attention: str, files: ModelFiles) -> Any:
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        files.folder,
        config=hf_config,
        dtype=dtype,
        attn_implementation=attention,
        trust_remote_code=False,
        use_safetensors=True,
        local_files_only=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        output_loading_info=True,
    )
    faults = {
        "missing": report["missing_keys"],
        "of the wrong shape": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            shown = short_repr(", ".join(sorted(names)), 200)
            raise StartupError(f"the tensors do not match config.json; {fault}: {shown}")
    return model
