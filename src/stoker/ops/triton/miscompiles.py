"""Finds the two known compiler faults in a compiled kernel, without running it.

Both arise from software pipelining, so `Variant.compile` answers them with a single stage.

- On Hopper, a `wgmma` reads its left operand from registers some time after it is issued. ptxas
  before 13.3 may reuse those registers meanwhile. That is a race, so a test can pass by luck, and
  only the machine code shows it.
- On the GPUs that have tensor memory, such as the B200, Triton before 3.9 can lose part of the sum
  when a loop chains two dots through one accumulator.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

TENSOR_MEMORY_ARCHS = range(100, 120)
FIRST_TRITON_WITH_CHAINED_DOTS = (3, 9)
VERDICT_FILE = "stoker-register-races-v1"  # kept with the kernel in Triton's cache
MOST_PENDING_GROUPS = 8  # older groups are merged, so that a loop with no wait has finite states

_PTX_REGISTER_OPERAND = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
_TTIR_DOT = re.compile(r"(%\S+) = tt\.dot %[^,]+, %[^,]+, (%[^,\s]+)")
_SASS_LINE = re.compile(
    r"^(?P<label>\.L\w+):|"
    r"/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<opcode>[\w.]+)(?P<operands>.*?);",
    re.MULTILINE,
)
_READS_FIRST_OPERAND = ("BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC")
_WRITES_AFTER_PREDICATE = ("ATOM", "LOP3", "SHFL")

Registers = frozenset[int]


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, such as LDS.64
    operands: list[str]
    is_predicated: bool


class Pending(NamedTuple):
    """The left-operand registers of the `wgmma`s that may still be running."""

    committed: tuple[Registers, ...] = ()  # group by group, oldest first
    uncommitted: Registers = frozenset()

    def after(self, instruction: Instruction) -> "Pending":
        """Returns what is pending once this instruction has been issued."""
        opcode, operands, is_predicated = instruction
        if "GMMA" in opcode:
            group = self.uncommitted | _registers(operands[1], count=4)
            if "gsb0" not in operands:
                return Pending(self.committed, group)
            groups = (*self.committed, group)
            if len(groups) > MOST_PENDING_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
            return Pending(groups)
        if opcode.startswith("WARPGROUP.DEPBAR") and not is_predicated:
            still_running = int(operands[1], 16)
            kept = self.committed[-still_running:] if still_running else ()
            return Pending(kept, self.uncommitted)
        return self


def known_fault(compiled: CompiledKernel) -> str | None:
    """Returns a description of the fault that this kernel has, if it has one."""
    target = compiled.metadata.target
    if target.backend != "cuda":
        return None
    if _PTX_REGISTER_OPERAND.search(compiled.asm["ptx"]) and _count_races(compiled):
        return "its machine code overwrites registers that a pending wgmma still reads"
    release = tuple(int(part) for part in triton.__version__.split(".")[:2])
    is_affected = target.arch in TENSOR_MEMORY_ARCHS and release < FIRST_TRITON_WITH_CHAINED_DOTS
    if is_affected and compiled.metadata.num_stages > 1 and chains_dots(compiled.asm["ttir"]):
        return "it chains two dots through one accumulator in a pipelined loop"
    return None


def chains_dots(ttir: str) -> bool:
    """Returns whether the result of one dot is the accumulator of another."""
    dots = _TTIR_DOT.findall(ttir)
    results = {result for result, _ in dots}
    return any(accumulator in results for _, accumulator in dots)


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def register_races(sass: str) -> list[Instruction]:
    """Returns each instruction that, on some path, writes a pending `wgmma`'s left operand."""
    code, labels = _parse(sass)
    racing: set[int] = set()
    visited: set[tuple[int, Pending]] = set()
    unvisited = [(0, Pending())]
    while unvisited:
        index, pending = state = unvisited.pop()
        if index == len(code) or state in visited:
            continue
        visited.add(state)
        instruction = code[index]
        written = _written_registers(instruction)
        if any(written & group for group in (*pending.committed, pending.uncommitted)):
            racing.add(index)
        pending = pending.after(instruction)
        unvisited += [(successor, pending) for successor in _successors(code, labels, index)]
    return [code[index] for index in sorted(racing)]


def _count_races(compiled: CompiledKernel) -> int:
    """Returns the number of races. Disassembly takes half a second, so the count is cached."""
    cache = get_cache_manager(compiled.hash)
    if path := cache.get_file(VERDICT_FILE):
        return int(Path(path).read_text())
    count = len(register_races(disassemble(compiled.asm["cubin"])))
    cache.put(str(count), VERDICT_FILE, binary=False)
    return count


def _parse(sass: str) -> tuple[list[Instruction], dict[str, int]]:
    """Returns the instructions, and the index that each label stands before."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in _SASS_LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            operands = [operand.strip() for operand in line["operands"].split(",")]
            code.append(Instruction(line["opcode"], operands, is_predicated=bool(line["guard"])))
    return code, labels


def _successors(code: list[Instruction], labels: dict[str, int], index: int) -> list[int]:
    """Returns the indices of the instructions that may run after this one."""
    opcode, operands, is_predicated = code[index]
    name = opcode.partition(".")[0]
    targets = []
    if name in ("BRA", "BRX", "CALL"):
        targets = [labels[label] for label in re.findall(r"\.L\w+", " ".join(operands))]
    # A branch with operands before its label has a condition among them.
    never_falls_through = name in ("EXIT", "RET") or (name == "BRA" and len(operands) == 1)
    return targets if never_falls_through and not is_predicated else [*targets, index + 1]


def _written_registers(instruction: Instruction) -> Registers:
    name, *modifiers = instruction.opcode.split(".")
    if name in _READS_FIRST_OPERAND:
        return frozenset()
    destination = instruction.operands[0]
    if name.startswith(_WRITES_AFTER_PREDICATE) and destination.startswith("P"):
        destination = instruction.operands[1]
    if "GMMA" in name:  # a tile of 64 x N sums in fp32 is spread over 128 threads
        return _registers(destination, count=int(modifiers[0].split("x")[1]) // 2)
    if name == "LDSM" and modifiers[-1] in ("2", "4"):
        return _registers(destination, count=int(modifiers[-1]))
    if name == "HMMA" or "128" in modifiers:
        return _registers(destination, count=4)
    is_pair = "64" in modifiers or "WIDE" in modifiers or (name == "CS2R" and not modifiers)
    return _registers(destination, count=2 if is_pair else 1)


def _registers(operand: str, count: int) -> Registers:
    """Returns `count` registers from the one named, or none if the operand is no register."""
    named = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(named[1]), int(named[1]) + count) if named else ())
