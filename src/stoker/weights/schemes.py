"""The schemes in which a checkpoint's modules may be quantised, and how a config names modules."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Literal, NamedTuple

from stoker.contract.errors import StartupError

Format = Literal["int", "float8", "awq", "gptq", "exl3", "nvfp4", "mxfp4", "mxfp8"]

MICROSCALED = ("nvfp4", "mxfp4", "mxfp8")  # the formats whose scales are single bytes
MX_GROUP = 32  # inputs that share a power of two in the microscaling formats, MXFP4 and MXFP8
NVFP4_GROUP = 16
EVERY_LINEAR = ("Linear",)  # as a list of targets


class Scheme(NamedTuple):
    """One way in which a checkpoint quantises modules."""

    method: str  # `quant_method`
    format: Format
    bits: int = 8
    group: int = 0  # inputs that share a scale; 0 is all of them
    row_block: int = 1  # outputs that share a scale; 0 is all of them
    zeros: bool = False  # whether it is asymmetric, and so has zero points
    reordered: bool = False  # whether inputs are grouped by activation order
    zero_offset: int = 0  # what to add to a stored zero
    targets: tuple[str, ...] = ()  # as the config lists them; for GPTQ, one `dynamic` pattern


class Rule(NamedTuple):
    """What a config says of some modules. The first rule that lists a module counts."""

    targets: tuple[str, ...]  # as `ModuleList` takes them
    scheme: Scheme | None  # None leaves them as floats


class ModuleList:
    """A config lists a module by its class, by a part of its name, or by a pattern.

    A pattern is `re:` and a regular expression, or a name in which `*` stands for anything.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set()
        self._patterns = []
        for entry in entries:
            # Configs nest and name the language model in different ways, which do not count.
            entry = re.sub(r"language_model\\?\.", "", entry).replace("backbone", "model")
            if entry.startswith("re:"):
                with contextlib.suppress(re.error):
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                pattern = ".*".join(map(re.escape, entry.split("*")))
                self._patterns.append(re.compile(rf"{pattern}(\.|$)"))
            else:
                self._names.add(entry)

    def names(self, module: str) -> bool:
        """Returns whether the module is listed under its whole name."""
        return module in self._names

    def __contains__(self, module: str) -> bool:
        if "Linear" in self._names or any(pattern.match(module) for pattern in self._patterns):
            return True
        if not self._names:
            return False
        words = module.split(".")
        spans = itertools.combinations(range(len(words) + 1), 2)
        return any(".".join(words[start:end]) in self._names for start, end in spans)


def require(is_implemented: object, what: str) -> None:
    if not is_implemented:
        raise StartupError(f"{what} is not implemented")


def candidate_schemes(schemes: Collection[Scheme], module: str) -> list[Scheme]:
    """Returns the schemes that the module may use.

    GPTQ stores zeros whether or not they count. So there, as in vLLM, the first `dynamic` pattern
    that matches the module says whether it is symmetric.
    """
    if not is_mixed(schemes) or any(each.format != "gptq" for each in schemes):
        return list(schemes)
    usual, *dynamic = schemes
    spellings = module, module.replace("language_model.", "")
    matching = (
        scheme for scheme in dynamic if any(re.match(scheme.targets[0], name) for name in spellings)
    )
    zeros = next(matching, usual).zeros
    # The tensors still choose the bits and the group.
    return list(dict.fromkeys(each._replace(zeros=zeros, targets=()) for each in schemes))


def is_mixed(schemes: Collection[Scheme]) -> bool:
    """Returns whether some of the schemes are symmetric and some are not."""
    return len({each.zeros for each in schemes}) > 1


def target_rank(scheme: Scheme, module: str) -> int:
    """Returns how well the scheme's targets name the module, from 0 for not at all.

    As in compressed-tensors, a name outranks a pattern, and a pattern a class.
    """
    module = module.replace("language_model.", "")
    classes, patterns, names = _split_targets(scheme.targets)
    if module in names:
        return 3
    if module in patterns:
        return 2
    is_embedding = module.endswith("embed_tokens")
    is_of_listed_class = any(each.endswith("Embedding") == is_embedding for each in classes)
    return 1 if is_of_listed_class else 0


@cache
def _split_targets(targets: tuple[str, ...]) -> tuple[set[str], ModuleList, ModuleList]:
    """Returns the targets that are classes, those that are patterns, and those that are names."""
    classes = {each for each in targets if each.isidentifier() and each[0].isupper()}
    patterns = {each for each in targets if each.startswith("re:")}
    return classes, ModuleList(patterns), ModuleList(set(targets) - patterns - classes)
