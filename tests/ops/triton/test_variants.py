"""Compiling the kernels for real cards, and the scan for known compiler faults."""

import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stoker.contract.errors import StartupError
from stoker.ops.triton import kernel, miscompiles
from stoker.ops.triton.miscompiles import chains_dots, register_races
from support.checkpoints.families import FAMILIES
from support.files import ROOT, outside_file
from support.kernels.triton_backend import UNINTERPRETED


def compile_variants(*flags):
    command = [sys.executable, ROOT / "benchmarks/variants.py", *flags]
    done = subprocess.run(command, env=UNINTERPRETED, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.full
def test_one_variant_of_each_kernel_compiles():
    report = compile_variants("--cards", "sm_120", "--one-each")
    sources = "".join(path.read_text() for path in (ROOT / "src/stoker/ops/triton").rglob("*.py"))
    kernels = set(re.findall(r"@Kernel\ndef _(\w+)", sources))
    unlaunched = kernels - set(re.findall(r"  (\w+)\(", report))
    assert unlaunched == {
        "add",
        "rescale",
        "clamp",
        "soft_cap",
        "scale_by_position",
        "rope",
        "selective_scan_tokens",
        "selective_scan_chunks",
        "gated_norm",
        "multiply_elements",
        "attend_to_latents",
        "average_keys",
        "attend_to_selection",
        "norm_streams",
        "gate_streams",
        "add_to_streams",
        "match_streams",
        "attend_both_ways",
        "mean_rows",
        "shrink",
        "expand",
        "look_up",
        "process_logits",
    }  # see the next test


@pytest.mark.full
def test_the_variants_that_no_deployment_launches_compile():
    command = [sys.executable, ROOT / "tests/support/programs/compile_other_variants.py"]
    done = subprocess.run(command, env=UNINTERPRETED, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\w+", done.stdout, re.MULTILINE) == [
        "add",
        "rescale",
        "clamp",
        "soft_cap",
        "scale_by_position",
        "rope",
        "multiply",
        "multiply",
        "finish",
        "selective_scan_tokens",
        "selective_scan_chunks",
        "gated_norm",
        "multiply_elements",
        "attend_to_latents",
        "merge",
        "average_keys",
        "attend_to_selection",
        "norm_streams",
        "gate_streams",
        "add_to_streams",
        "match_streams",
        "attend_both_ways",
        "mean_rows",
        "multiply",
        "multiply",
        "shrink",
        "expand",
        "finish",
        "embed",
        "look_up",
        "process_logits",
    ]
    assert done.stdout.count("ACTIVATION=gelu_tanh") == 3


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_120", "gfx1201"])
def test_every_variant_of_the_real_models_compiles_and_fits(target):
    report = compile_variants("--cards", target)
    assert re.search(rf"{target}: \d\d+ variants compiled.* 0 have the register race", report)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90", "sm_120", "gfx1201"])
def test_every_variant_of_each_familys_real_config_compiles_and_fits(target):
    names = [name for family in FAMILIES for name in family.real_configs]
    configs = [outside_file(f"reference/configs/families/{name}") for name in names]
    report = compile_variants("--cards", target, "--configs", *configs)
    assert re.search(rf"{target}: \d\d+ variants compiled.* 0 have the register race", report)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90", "sm_120", "gfx1201"])
def test_the_products_of_ggufs_types_and_4_bit_floats_compile_and_fit(target):
    """Between them, these take every branch of the weight decoder."""
    names = ["Q2_K", "Q5_1", "Q6_K", "IQ4_XS", "MXFP4", "NVFP4 cut"]
    command = [sys.executable, ROOT / "tests/support/programs/compile_layouts.py", target, *names]
    environment = UNINTERPRETED | {"PYTHONPATH": f"{ROOT / 'benchmarks'}:{ROOT / 'tests'}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 4 * len(names)
    assert "RACES" not in done.stdout


def sass(*lines):
    """Lays out instructions and labels as nvdisasm prints them."""
    return "\n".join(
        line if line.endswith(":") else f"        /*{16 * index:04x}*/    {line} ;"
        for index, line in enumerate(lines)
    )


PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"  # it reads R8 to R11
OTHER_PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{n}" for n in (0, 1))


@pytest.mark.parametrize(
    "lines, racing",
    [
        ([PRODUCT, "MOV R11, R2"], ["MOV"]),
        ([PRODUCT, "MOV R12, R8"], []),
        ([PRODUCT, "LDS.64 R7, [R2]", "LDS R7, [R2]"], ["LDS.64"]),
        ([PRODUCT, "LOP3.LUT P0, R9, R1, R2, RZ, 0xc0, !PT"], ["LOP3.LUT"]),
        ([PRODUCT, WAIT_FOR_ALL, "MOV R8, R2"], []),
        ([PRODUCT, f"@P0 {WAIT_FOR_ALL}", "MOV R8, R2"], ["MOV"]),
        ([PRODUCT, OTHER_PRODUCT, WAIT_FOR_ALL_BUT_ONE, "MOV R8, R2", "PRMT R12, R2"], ["PRMT"]),
        (["HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", "MOV R8, R2"], []),
        ([PRODUCT, "BRA `(.L_x_1)", "MOV R8, R2", ".L_x_1:", "EXIT"], []),
        # The next pass of a loop decodes its weights while the last product still runs.
        ([".L_x_0:", "PRMT R8, R2", PRODUCT, WAIT_FOR_ALL_BUT_ONE, "@P0 BRA `(.L_x_0)"], ["PRMT"]),
        ([".L_x_0:", "PRMT R8, R2", PRODUCT, WAIT_FOR_ALL, "@P0 BRA `(.L_x_0)"], []),
    ],
)
def test_the_scan_finds_writes_to_a_pending_products_registers(lines, racing):
    assert [each.opcode for each in register_races(sass(*lines))] == racing


def test_dots_are_chained_only_through_an_accumulator():
    first = "%1 = tt.dot %a, %b, %acc : tensor<16x16xf32>\n"
    assert chains_dots(first + "%2 = tt.dot %c, %b, %1, inputPrecision = tf32 : tensor<16x16xf32>")
    assert not chains_dots(first + "%2 = tt.dot %1, %b, %acc : tensor<16x16xf32>")


@pytest.mark.parametrize(
    "version, arch, stages, is_faulty",
    [
        ("3.7.1", 100, 3, True),
        ("3.7.1", 100, 1, False),
        ("3.7.1", 120, 3, False),
        ("3.10.0", 100, 3, False),
    ],
)
def test_chained_dots_are_a_fault_only_with_tensor_memory_and_an_older_triton(
    monkeypatch, version, arch, stages, is_faulty
):
    monkeypatch.setattr(miscompiles.triton, "__version__", version)
    target = SimpleNamespace(backend="cuda", arch=arch)
    compiled = SimpleNamespace(
        metadata=SimpleNamespace(target=target, num_stages=stages),
        asm={"ptx": "", "ttir": "%1 = tt.dot %a, %b, %acc\n%2 = tt.dot %c, %b, %1\n"},
    )
    assert bool(miscompiles.known_fault(compiled)) == is_faulty


def test_a_variant_that_does_not_compile_is_named(monkeypatch):
    monkeypatch.setattr(kernel, "_Source", lambda *arguments: None)
    monkeypatch.setattr(kernel.triton, "compile", Mock(side_effect=RuntimeError("a pass failed")))
    product = SimpleNamespace(name="multiply", jit=SimpleNamespace(arg_names=[]))
    with pytest.raises(StartupError, match=r"cannot compile multiply\(\) .*: a pass failed"):
        kernel.Variant(product, (), 4, 3).compile(kernel.Hardware(None, 1, 1))


@pytest.mark.parametrize("least_faulty_stages", [2, 1])
def test_a_miscompiled_variant_gets_one_stage_or_else_is_refused(monkeypatch, least_faulty_stages):
    def pretend_to_compile(source, target, options):
        return SimpleNamespace(metadata=SimpleNamespace(shared=0, **options))

    def fault(compiled):
        return "it races" if compiled.metadata.num_stages >= least_faulty_stages else None

    monkeypatch.setattr(kernel, "_Source", lambda *arguments: None)
    monkeypatch.setattr(kernel.triton, "compile", pretend_to_compile)
    monkeypatch.setattr(kernel, "known_fault", fault)
    product = SimpleNamespace(name="multiply", jit=SimpleNamespace(arg_names=[]))
    variant, card = kernel.Variant(product, (), 4, 3), kernel.Hardware(None, 1, 1)
    if least_faulty_stages == 2:
        assert variant.compile(card).metadata.num_stages == 1
    else:
        with pytest.raises(StartupError, match=r"miscompiles multiply\(\) .*it races"):
            variant.compile(card)
