"""vLLM's command lines: each flag works, gets a notice, or is refused by name."""

import argparse
import importlib
import json
import logging
import re
import shlex

import pytest

from stoker.__main__ import COMMANDS, main
from stoker.args import flags
from stoker.args.parser import Parser, amount
from stoker.contract.vllm.flag_names import VLLM_FLAGS, is_vllm_flag
from stoker.contract.vllm.flags import check_vllm_flags
from support.commands import parse_flags
from support.files import outside_file
from support.http.server import serve


@pytest.fixture
def refusal(tiny, capsys, monkeypatch):
    def run(*words):
        monkeypatch.setattr("signal.signal", lambda *_: None)
        try:
            assert main(["serve", str(tiny), "--port", "0", *map(str, words)]) == 1
        except SystemExit as ending:
            assert ending.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_every_flag_in_the_reference_is_known():
    reference = outside_file("reference/api.md").read_text()
    listed = reference[reference.index("## Flags that stoker") : reference.index("## What annoys")]
    parser = Parser()
    flags.add_arguments(parser)
    named = set(re.findall(r"`(--[a-z][a-z-]+)", listed)) - {"--no-"}
    assert len(named) > 60 and named - {*parser.actions_by_flag} == set()


def test_a_real_launch_line_works(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    line = f"""--chat-template {tmp_path}/t.jinja --enable-auto-tool-choice --tool-call-parser glm47
        --reasoning-parser glm45 --dtype bfloat16 --max-model-len 2k --generation-config {tiny}
        --load-format safetensors --attention-backend FLASHINFER_MLA_SPARSE_SM120 --moe-backend b12x
        -tp 1 --dcp-comm-backend a2a --enable-expert-parallel --disable-custom-all-reduce
        --kv-cache-dtype fp8
        --gpu-memory-utilization 0.97 --enable-prefix-caching --enable-chunked-prefill
        --limit-mm-per-prompt '{{"image":8,"video":0}}' --max-num-batched-tokens 2048 -O3
        --max-num-seqs 4 --trust-remote-code -cc.mode=3
        --override-generation-config.max_new_tokens 3"""
    with serve(tiny, *shlex.split(line)) as server:
        reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "ab"}])
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 3)
        assert "Parsers: tool calls glm47, reasoning glm45\n" in server.log
        for name in ("--moe-backend", "--trust-remote-code", "--attention-backend"):
            assert server.log.count(f"{name} is accepted and changes nothing") == 1


@pytest.mark.parametrize(
    "line, cause",
    [
        ("-tp 0", "--tensor-parallel-size must be a whole number from 1"),
        ("--decode_context_parallel_size=2", "--decode-context-parallel-size 2 must divide"),
        ("--speculative-config.method eagle3", "--speculative-config"),
        ("--enable-tower-connector-lora", "--enable-tower-connector-lora is not supported"),
        ("--lora-modules a=b a=d", "--lora-modules names 'a' twice"),
        ("--load-format bitsandbytes", "--load-format must be one of"),
        ("--task transcription", "--task must be one of"),
        ("--max-model-length 5", "did you mean --max-model-len?"),
        ("--tensor-paralel-size=2", "did you mean --tensor-parallel-size?"),
        ("--grpc", "'--grpc' is one of vLLM's, and is not supported"),
        ("--max-num-queued-token 5", "is not supported; --help"),
        ("--zzz", "'--zzz' is not supported; --help"),
        ("extra", "unexpected argument 'extra'"),
        ("--tool-call-parser hermès", "hermes"),
        ("--hf-overrides [1]", "not a JSON object"),
        ("--override-generation-config.top_p 7", "top_p"),
        ("--override-generation-config.beams 7", "not 'beams'"),
        ("--structured-outputs-config.enable_in_reasoning true", "enable_in_reasoning"),
        ("--api-key ''", "must not be empty"),
        ("--ssl-certfile /absent.pem", "/absent.pem"),
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--allowed-local-media-path /absent", "not a folder"),
        ("--config /absent.yaml", "cannot read /absent.yaml"),
        ("--config ~no-user.yaml", "cannot read ~no-user.yaml"),
        ("--chat-template ~no-user.jinja", "cannot read ~no-user.jinja"),
        ("--generation-config ~no-user", "cannot read ~no-user/"),
        ("--allowed-local-media-path ~no-user", "not a folder"),
        ("--tokenizer ~no-user/model", "no folder '~no-user/model'"),
        (f"--tokenizer {'a' * 300}", "File name too long: 'aaa"),
    ],
)
def test_a_refusal_names_the_flag(refusal, line, cause):
    assert cause in refusal(*shlex.split(line))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_real_flag_is_never_taken_for_a_typo(command, capsys):
    parser = Parser()
    importlib.import_module(COMMANDS[command][0]).add_arguments(parser)
    names = {*VLLM_FLAGS, "--no-enable-log-outputs"} - {*parser.actions_by_flag}
    assert {"--grpc", "--max-num-queued-tokens", "--log-level", "-dc"} <= names
    for name in names:
        with pytest.raises(SystemExit):
            parser.parse_args([f"{name}=1"])
        assert f"'{name}' is one of vLLM's" in capsys.readouterr().err


def test_every_flag_of_the_published_launch_lines_is_known_as_vllms():
    lines = json.loads(outside_file("data/launch-lines.json").read_text())
    names = {re.split("[=.]", word)[0] for line in lines for word in line if word.startswith("--")}
    names = {name.replace("_", "-") for name in names}
    parser = Parser()
    flags.add_arguments(parser)
    unknown = {name for name in names if not is_vllm_flag(name)} - {*parser.actions_by_flag}
    # One is an abbreviation, and the other is misspelt.
    assert unknown == {"--tensor-parallel", "--tool-call-parser-plugin"}


def test_the_notes_on_log_and_offloading_flags_say_what_is_so(caplog):
    args = parse_flags("m", "--max-log-len", 100, "--cpu-offload-gb", 8)
    with caplog.at_level(logging.INFO, "stoker"):
        assert flags.read_settings(args).max_model_len is None
    offloading, logging_note = caplog.messages
    assert "all weights must fit" in offloading and "never holds a prompt" in logging_note


def test_a_config_file_as_people_save_it(tmp_path, refusal):
    path = tmp_path / "flags.yaml"
    lines = """# comment
        model: some/model
        port: 9
        max_model_len: 32k

        served-model-name: [a, 7]
        enable-prefix-caching: false
        no-language-model-only: yes
        Trust-Remote-Code: True
        api-key: 123
        chat-template: "-{{ x }}"
        limit-mm-per-prompt: {image: 8}
        hf-overrides.a.b: 1
        allowed-origins: [https://a.test]
        revision:"""
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n".join(map(str.strip, lines.splitlines())).encode())
    args = parse_flags("--port", 10, "--config", path, "--limit-mm-per-prompt.video", 0)
    assert (args.model, args.port, args.max_model_len) == ("some/model", 10, 32000)
    assert (args.served_model_name, args.api_key, args.revision) == (["a", "7"], ["123"], None)
    assert (args.enable_prefix_caching, args.language_model_only) == (False, False)
    assert (args.trust_remote_code, args.chat_template) == (True, "-{{ x }}")
    assert args.limit_mm_per_prompt == {"image": 8, "video": 0}
    assert (args.hf_overrides, args.allowed_origins) == ({"a": {"b": 1}}, ["https://a.test"])


@pytest.mark.parametrize("value", ["0123", "1.10", "1_0", "on", "2025-01-31", "12:30", "0x1F"])
def test_a_config_value_stays_as_it_is_written(tmp_path, value):
    path = tmp_path / "flags.yaml"
    path.write_text(f"api-key: {value}\nserved-model-name: [{value}]\nmax-model-len: 32_768")
    args = parse_flags("--config", path)
    assert (args.api_key, args.served_model_name, args.max_model_len) == ([value], [value], 32768)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("prot: 1", "did you mean --port?"),
        ("seed: soon", "invalid int value: 'soon'"),
        ("dtype: bf17", "--dtype must be one of"),
        ("\tseed: 1", "not valid YAML"),
        ("seed: \0", "not valid YAML"),
        ("seed: [", "not valid YAML"),
        ("api-key:", "must not be empty"),
        ("api-key: []", "must not be empty"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_mistake_in_a_config_file_gets_its_line(tmp_path, refusal, line, cause):
    (path := tmp_path / "flags.yaml").write_text(f"max-num-seqs: 4\r\n\r\n{line}")
    message = refusal("--config", path)
    assert f"{path}, line 3: " in message and cause in message


def test_a_mistake_on_the_command_line_is_not_blamed_on_the_config_file(tmp_path, refusal):
    (path := tmp_path / "flags.yaml").write_text("dtype: float16")
    assert "flags.yaml" not in refusal("--config", path, "--dtype", "bf17")
    path.write_text("- a")
    assert "line 1: the file must map" in refusal("--config", path)


@pytest.mark.parametrize("content, cause", [("\r\n", "holds no Jinja"), ("\n{% if %}", "line 2")])
def test_a_bad_template_file_is_named(tmp_path, refusal, content, cause):
    (path := tmp_path / "chat.jinja").write_text(content)
    message = refusal("--chat-template", path)
    assert str(path) in message and cause in message


def test_harmless_values_get_one_line_each(caplog):
    with caplog.at_level(logging.INFO, "stoker"):
        check_vllm_flags(
            {
                "tokenizer_mode": "auto",
                "enable_tower_connector_lora": False,
                "block_size": 32,
                "dtype": "x",
            }
        )
    assert len(caplog.messages) == 3


def test_amounts():
    texts = ["4096", "32k", "32K", "1.5M", "2GB", "2GiB", "2 gib"]
    assert list(map(amount, texts)) == [4096, 32000, 32768, 3 << 19, 2 * 10**9, 2 << 30, 2 << 30]
    for text in ("1.5", "-1", "k"):
        with pytest.raises(argparse.ArgumentTypeError):
            amount(text)
