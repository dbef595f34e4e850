"""Works out from a module's tensors which of the config's schemes it is stored in."""

from collections.abc import Collection

from stoker.ops.layouts import RUN, padded
from stoker.weights.checkpoint import FLOAT_TYPES
from stoker.weights.formats import (
    Exl3,
    Plain,
    Quantised,
    RowMajor,
    Stacked,
    Stored,
    StoredWeight,
    Transposed,
)
from stoker.weights.microscaled import Microscaled, is_microscaled_stack
from stoker.weights.schemes import MICROSCALED, Scheme, candidate_schemes, is_mixed, target_rank

_FORMATS: dict[str, type[Quantised]] = {  # by `Scheme.format`, apart from `MICROSCALED`
    "int": RowMajor,
    "float8": RowMajor,
    "awq": Transposed,
    "gptq": Transposed,
    "exl3": Exl3,
}


def weight_in(stored: Stored, module: str, shape: tuple[int, int], scheme: Scheme) -> StoredWeight:
    """Returns a module's weight of [rows, inputs] as this scheme stores it."""
    if scheme.format in MICROSCALED:
        return Microscaled(stored, f"{module}.weight", shape, scheme)
    return _FORMATS[scheme.format](stored, module, *shape, scheme)


def is_quantised(stored: Stored, module: str) -> bool:
    if weight := stored.get(f"{module}.weight"):
        return weight.dtype not in FLOAT_TYPES
    return any(f"{module}.{suffix}" in stored for suffix in ("trellis", "weight_packed", "qweight"))


def bias_size(stored: Stored, module: str, rows: int) -> int:
    """Returns the length of the stored bias, which EXL3 may pad as it pads the outputs."""
    bias = stored.get(f"{module}.bias")
    padded_rows = padded(rows, RUN)
    is_padded = bias and bias.shape == (padded_rows,) and f"{module}.trellis" in stored
    return padded_rows if is_padded else rows


def find_weight(
    stored: Stored, schemes: Collection[Scheme], name: str, shape: tuple[int, ...], inputs: int
) -> StoredWeight:
    """Returns the weight `name` in the format that its tensors fit best."""
    module = name.removesuffix(".weight")
    schemes = candidate_schemes(schemes, module)
    if len(shape) == 3 and is_microscaled_stack(stored, name):
        stacks = (Microscaled(stored, name, shape, s) for s in schemes if s.format in MICROSCALED)
        if best := min(stacks, key=lambda each: len(_wrong_tensors(stored, each)), default=None):
            return best
    if schemes and len(shape) == 3 and name in stored and stored[name].dtype not in FLOAT_TYPES:
        return _stacked_experts(stored, schemes, name, shape)
    if not schemes or len(shape) != 2 or not is_quantised(stored, module):
        return Plain(stored, name, shape, inputs)
    return _best_fit(stored, schemes, module, (shape[0], inputs), targeted_as=module)


def _stacked_experts(
    stored: Stored, schemes: Collection[Scheme], name: str, shape: tuple[int, ...]
) -> Stacked:
    num_experts, rows, inputs = shape
    module = name.removesuffix(".weight")
    experts = [
        _best_fit(tensors, schemes, Stacked.EXPERT_MODULE, (rows, inputs), targeted_as=module)
        for tensors in Stacked.split(stored, name, num_experts)
    ]
    return Stacked(name, experts, rows)


def _best_fit(
    stored: Stored,
    schemes: Collection[Scheme],
    module: str,
    shape: tuple[int, int],
    *,
    targeted_as: str,
) -> StoredWeight:
    """Returns the module in the scheme that leaves the fewest tensors missing or misshapen.

    A module that has lost its zero point looks symmetric. So where schemes fit alike but for that
    tensor, a symmetric one wins only if its targets name the module better. `targeted_as` is the
    module's name for that purpose.
    """
    weights = {each: weight_in(stored, module, shape, each) for each in schemes}
    zero_point = f"{module}.weight_zero_point"
    is_symmetry_in_doubt = is_mixed(schemes) and zero_point not in stored

    def misfit(scheme: Scheme) -> tuple[int, ...]:
        wrong = _wrong_tensors(stored, weights[scheme])
        if not is_symmetry_in_doubt:
            return (len(wrong),)
        return len(wrong - {zero_point}), -target_rank(scheme, targeted_as), not scheme.zeros

    best = min(schemes, key=misfit) if len(weights) > 1 else next(iter(schemes))
    return weights[best]


def _wrong_tensors(stored: Stored, weight: StoredWeight) -> set[str]:
    return {name for name, each in weight.expected.items() if not each.matches(stored.get(name))}
