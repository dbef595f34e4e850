"""Finds out by running a transformers model what its attention needs, and whether that is all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.contract.errors import StartupError
from stoker.worker.faults import one_line
from stoker.worker.transformers.module import CausalLm

# Other arguments that a layer passes to its attention function would change the result.
_KNOWN_ARGUMENTS = {"mask", "scaling", "softcap", "s_aux", "sliding_window", "dropout"}
_TOKENS = 6  # in the trial of whether a sequence can be cut


class AttentionLayer(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    has_sinks: bool


class Outline(NamedTuple):
    layers: list[AttentionLayer]  # in the order in which they are called
    hidden_width: int  # of what the head reads
    vocab_size: int


def outline(model: CausalLm, context: int) -> Outline:
    """Runs a model that has no weights yet, on the meta device."""
    layers = []

    def attend(query: Tensor, key: Tensor, value: Tensor, named: dict[str, Any]) -> Tensor:
        for name in named.keys() - _KNOWN_ARGUMENTS:
            is_about_attention = "bias" in name or "indices" in name or "mask" in name
            if is_about_attention and named[name] is not None:
                raise StartupError(f"its attention takes {name}, which is not implemented")
        _, num_heads, num_rows, head_dim = query.shape
        if key.shape[2] != num_rows:
            raise StartupError("its attention has other keys than one for each token")
        layer = AttentionLayer(
            num_heads=num_heads,
            num_kv_heads=key.shape[1],
            head_dim=head_dim,
            value_dim=value.shape[3],
            scale=named.get("scaling") or head_dim**-0.5,
            window=_window_of(named["mask"], context),
            soft_cap=named.get("softcap"),
            has_sinks=named.get("s_aux") is not None,
        )
        layers.append(layer)
        return query.new_empty((1, num_rows, num_heads, layer.value_dim))

    model.attend = attend
    tokens = torch.zeros(3, dtype=torch.int64, device="meta")
    try:
        hidden = model.hidden_states(tokens, positions=tokens)
        logits = model.logits(hidden)
    except StartupError:
        raise
    except Exception as error:  # A model's code may fail in any way on tensors without values.
        raise StartupError(f"transformers cannot trace this model: {one_line(error)}") from None
    if not layers:
        raise StartupError("it has no attention layer")
    return Outline(layers, hidden_width=hidden.shape[1], vocab_size=logits.shape[1])


def _window_of(mask_function: Any, context: int) -> int | None:
    """Returns the window that a mask stands for, and refuses any mask that is not such a one."""
    if not callable(mask_function):
        raise StartupError("it makes its own attention mask, which is not implemented")
    zero = torch.tensor(0)
    keys = torch.arange(context + 2)

    def seen_from(position: int) -> Tensor:
        seen: Tensor = mask_function(zero, zero, torch.tensor(position), keys)
        return seen

    window = int(seen_from(context - 1).sum())
    for position in (0, context // 3, context - 2, context - 1):
        if not seen_from(position).equal((keys <= position) & (keys > position - window)):
            raise StartupError("its attention is neither causal nor a sliding window")
    return window if window < context else None


def check_rows_stand_alone(model: CausalLm, vocab_size: int) -> None:
    """Refuses a model whose tokens affect one another outside attention, as in a recurrence.

    Such a model would mix the requests of a step. With attention left out, a row must be the same
    after any other rows, and at any place in the step.
    """

    def attend_to_itself(query: Tensor, key: Tensor, value: Tensor, named: Any) -> Tensor:
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2)

    model.attend = attend_to_itself
    positions = torch.arange(_TOKENS, device=model.module.device)
    tokens = (7 * positions + 11) % vocab_size
    forwards = model.hidden_states(tokens, positions).float()
    backwards = model.hidden_states(tokens.flip(0), positions.flip(0)).flip(0).float()
    if (forwards - backwards).norm() > 0.02 * forwards.norm():
        raise StartupError("its tokens affect one another outside attention")
