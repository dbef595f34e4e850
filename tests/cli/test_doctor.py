"""`stoker doctor`, and the checks that a first start runs before it serves."""

import json
import os
import re
import subprocess
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from stoker.args.parser import Parser
from stoker.checks.passes import FOLDER
from stoker.cli import doctor
from stoker.contract.settings import version
from stoker.engine.doctor import Doctor
from stoker.engine.replicas import ranks
from support.checkpoints import real_layout
from support.checkpoints.encoders import write_encoder
from support.checkpoints.tiny import write_hybrid
from support.commands import STOKER, stoker_with
from support.faults import actions
from support.faults.injection import Faults
from support.files import CONFIGS, SMOL, downloaded
from support.http.server import serve
from support.marks import full

# This command gives up on a start that reports no progress for a few seconds.
STOKER_WITH_SHORT_TIMEOUT = stoker_with({ranks: {"FIRST_START_SECONDS": 6}})
SMALL = "--max-num-batched-tokens", "2", "--max-num-seqs", "2", "--max-model-len", "64"
INTERPRETED = "--backend", "triton", "--dtype", "float32", *SMALL


def run(*words, fault=None, folder=None, command=STOKER):
    environment = dict(os.environ)
    if fault:
        faults = Faults(folder)
        faults.at_start(fault)
        environment |= faults.environment | {"XDG_CACHE_HOME": str(folder)}
    words = [*command, *map(str, words)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=3000)
    assert "Traceback" not in done.stderr
    return done


def passing_report(*words):
    done = run("doctor", *words, "--json")
    report = json.loads(done.stdout)
    assert not [each for each in report["ops"] if not each["ok"]]
    assert done.returncode == 0 and report["ok"], done.stderr
    for each in report["ops"]:
        assert each["error"] <= each["tolerance"] and each["seconds"] > 0 <= each["share_of_limit"]
    return report


@pytest.mark.full
def test_it_checks_mamba_on_ranks_that_divide_a_group():
    report = passing_report(CONFIGS / "tiny-granite-4.json", "-tp", "2", *SMALL)
    ops = {each["op"] for each in report["ops"]}
    assert {"convolve", "selective_scan", "gated_mean_square", "gated_norm"} < ops


@pytest.mark.full
def test_it_checks_each_ranks_ops_and_the_collectives_from_a_config_alone():
    flags = "-tp", "2", "-dcp", "2", "-ep", "--language-model-only", *SMALL
    report = passing_report(CONFIGS / "tiny-glm5-next.json", *flags)
    for rank in (0, 1):
        ops = {each["op"] for each in report["ops"] if each["rank"] == rank}
        assert {"linear", "moe", "delta_rule", "narrow_selection", "sparse_attention"} < ops
        assert ("sample" in ops) == (rank == 0)
        assert [each["collective"] for each in report["collectives"] if each["rank"] == rank] == [
            "all_reduce among tensor-parallel ranks",
            "all_gather among tensor-parallel ranks",
            "all_gather among context-parallel ranks",
            "all_to_all among context-parallel ranks",
        ]
    machine = report["machines"][0]
    assert machine["cores"] >= 1 and machine["instruction_sets"][-1] == "portable"
    assert machine["libraries"]["torch"] == torch.__version__
    assert machine["libraries"]["stoker"] == version()


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt-oss", "glm4-moe", "laguna"])
def test_it_checks_experts_with_biases_groups_and_a_soft_cap(name):
    report = passing_report(CONFIGS / f"tiny-{name}.json", *SMALL)
    assert {"route", "moe"} < {each["op"] for each in report["ops"]}


@pytest.mark.full
def test_it_names_a_wrong_op_and_one_that_crashes_and_checks_the_rest(tiny, tmp_path):
    done = run("doctor", tiny, *SMALL, fault=actions.spoil_native_rope, folder=tmp_path)
    assert done.returncode == 1
    assert set(re.findall(r"^FAILED +0 +(\w+)", done.stdout, re.M)) == {"rope", "rope_angles"}
    assert re.search(r"the op rope \(.*\) differs from its reference by", done.stdout)
    assert re.search(r"the op rope_angles \(.*\) did not finish: .* signal 11", done.stdout)
    assert re.search(r"^ok +0 +score", done.stdout, re.M) and done.stdout.count("Libraries") == 1


@pytest.mark.parametrize("command", [["serve", "--port", "0"], full(["doctor"])])
def test_a_wrong_triton_kernel_is_named(tiny, tmp_path, command):
    done = run(
        *command, tiny, *INTERPRETED, fault=actions.spoil_triton_rope_angles, folder=tmp_path
    )
    said = done.stdout + done.stderr
    assert done.returncode == 1 and "Ready" not in said and not (tmp_path / FOLDER).exists()
    assert set(re.findall(r"the op (\w+) \(.*\) differs from its reference", said)) == {
        "rope_angles"
    }


@pytest.mark.full
def test_a_pass_is_remembered_until_the_variants_change(tiny, tmp_path):
    def checks(*flags):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        with serve(tiny, *INTERPRETED, *flags, env=environment) as server:
            return "checked against its reference" in server.log, len(
                [*tmp_path.glob(f"{FOLDER}/*")]
            )

    assert checks("--skip-kernel-check") == (False, 0)
    assert checks() == (True, 1)
    assert checks() == (False, 1)
    assert checks("--kv-cache-dtype", "fp8") == (True, 2)


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["doctor"]])
@pytest.mark.parametrize(
    "kind, hangs, error",
    [
        ("all_reduce", False, "all_reduce among tensor-parallel ranks gave rank 1 wrong values"),
        full(
            "all_gather",
            True,
            "rank 1 made no progress for 7 s while proving all_gather among tensor-parallel ranks",
        ),
    ],
)
def test_a_rank_that_skips_a_collective_is_named(tiny, tmp_path, command, kind, hangs, error):
    fault = partial(actions.skip_collective_on_rank_1, collective=kind, hangs=hangs)
    flags = "-tp", "2", "--step-timeout", "1", *SMALL
    stoker = STOKER_WITH_SHORT_TIMEOUT if hangs else STOKER
    done = run(*command, tiny, *flags, fault=fault, folder=tmp_path, command=stoker)
    said = done.stdout + done.stderr
    assert done.returncode == 1 and error in said and "Loading weights" not in said


@pytest.mark.full
def test_ranks_that_hang_in_a_gpus_collective_are_all_named_with_the_cures(tiny, tmp_path):
    flags = "--port", "0", "-tp", "2", "--step-timeout", "1", *INTERPRETED, "--skip-kernel-check"
    done = run(
        "serve",
        tiny,
        *flags,
        fault=actions.hang_in_torch_distributed,
        folder=tmp_path,
        command=STOKER_WITH_SHORT_TIMEOUT,
    )
    assert done.returncode == 1
    assert "ranks 0 and 1 made no progress for 7 s while proving all_reduce" in done.stderr
    assert "NCCL_P2P_DISABLE=1" in done.stderr and "NCCL_PROTO=Simple" in done.stderr


@pytest.mark.full
def test_a_first_start_that_makes_no_progress_is_ended(tiny, tmp_path):
    words = "serve", tiny, "--port", "0", "--step-timeout", "1"
    done = run(
        *words, fault=actions.hang_while_loading, folder=tmp_path, command=STOKER_WITH_SHORT_TIMEOUT
    )
    assert "rank 0 made no progress for 7 s while loading the weights" in done.stderr


@pytest.mark.full
def test_the_deadline_of_a_first_start_follows_progress(tiny, tmp_path):
    faults = Faults(tmp_path)
    faults.at_start(partial(actions.load_slowly, seconds=9))
    environment = os.environ | faults.environment
    with serve(
        tiny, "--step-timeout", "1", command=STOKER_WITH_SHORT_TIMEOUT, env=environment
    ) as server:
        assert float(re.search(r"Ready in ([\d.]+) s", server.log)[1]) > 9


@pytest.mark.parametrize(
    "flags, error",
    [
        (["--backend", "torch"], "the reference itself"),
        (["--rank", "1"], "--rank must be from 0 to 0"),
        full(["-tp", "3"], "--tensor-parallel-size 3 cannot divide"),
    ],
)
def test_what_cannot_be_checked_is_refused(tiny, flags, error):
    done = run("doctor", tiny, *flags)
    assert done.returncode == 1 and error in done.stderr


def test_an_interrupted_report_is_not_ok(monkeypatch, capsys):
    monkeypatch.setattr(Doctor, "__iter__", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(doctor, "logging", Mock())
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    doctor.add_arguments(parser := Parser(prog="stoker doctor"))
    with pytest.raises(KeyboardInterrupt):
        doctor.run(parser.parse_args([str(CONFIGS / "tiny-qwen3-next.json"), "--json"]))
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["error"]) == (False, "interrupted")


@pytest.mark.full
def test_without_torch_the_portable_kernels_are_the_reference(tiny, tmp_path):
    done = run("doctor", tiny, *SMALL, fault=actions.hide_torch, folder=tmp_path)
    assert done.returncode == 0 and "against the portable kernels" in done.stdout


@pytest.mark.full
def test_it_passes_on_a_real_model_and_downloads_no_weights(tmp_path):
    downloaded(SMOL)  # which skips the test without a network
    report = passing_report(SMOL, "--download-dir", tmp_path)
    assert any(each["case"].startswith("49152x576 bfloat16") for each in report["ops"])
    assert [*tmp_path.rglob("config.json")] and not [*tmp_path.rglob("*.safetensors")]


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, pack, kind",
    [
        ("small-qwen3-next", real_layout.int4, "int4"),
        ("small-glm5-next", real_layout.int4, "int4"),
        ("small-glm5-next", real_layout.exl3, "trellis"),
    ],
)
def test_it_passes_on_the_small_hybrids_on_triton(tmp_path, name, pack, kind):
    write_hybrid(tmp_path, name, dtype=torch.bfloat16)
    real_layout.pack_experts(tmp_path, pack)
    report = passing_report(tmp_path, "--backend", "triton", "--max-num-batched-tokens", "64")
    assert any(each["op"] == "moe" and kind in each["case"] for each in report["ops"])
    assert all(each["variants"] for each in report["ops"])


@pytest.mark.parametrize(
    "model_type, flags", [full("bert", ()), full("modernbert", ()), full("bert", INTERPRETED)]
)
def test_it_checks_an_encoders_ops(tmp_path, model_type, flags):
    head = "ForSequenceClassification"
    write_encoder(tmp_path, model_type, head, num_hidden_layers=2)
    ops = {each["op"] for each in passing_report(tmp_path, *SMALL, *flags)["ops"]}
    assert {"encoder_attention", "layer_norm", "mean_rows", "linear"} < ops
    assert not ops & {"attention", "sample"}
