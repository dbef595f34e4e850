"""`SamplingParams`, `EngineArgs` and the settings, in the forms that vLLM's scripts give them."""

import copy
import dataclasses
import pickle

import pytest

from stoker import AsyncEngineArgs, EngineArgs, SamplingParams
from stoker.contract.settings import Settings
from stoker.engine.offline.settings import read_settings
from stoker.sampling_params import (
    BeamSearchParams,
    GuidedDecodingParams,
    RequestOutputKind,
    StructuredOutputsParams,
)
from stoker.utils import FlexibleArgumentParser


def settings_of(engine_args):
    arguments = dataclasses.asdict(engine_args)
    return read_settings(arguments.pop("model"), arguments)


def test_arguments_that_ask_for_nothing_are_accepted():
    harmless = {
        **{"skip_tokenizer_init": False, "allowed_local_media_path": "", "hf_token": True},
        **{"offload_group_size": 0, "offload_num_in_group": 1, "mm_processor_kwargs": {}},
        **{"logits_processors": [], "config_format": "auto", "use_tqdm_on_load": True},
        **{"served_model_name": "mine", "device": "auto", "disable_sliding_window": False},
    }
    assert read_settings("m", harmless) == Settings(model="m")
    assert read_settings("m", {"device": "cpu"}).backend == "native"


@pytest.mark.parametrize(
    "name, value",
    [
        ("disable_sliding_window", True),
        ("mm_processor_kwargs", {"max_pixels": 9}),
        ("logits_processors", [object]),
        ("worker_extension_cls", "mine.Extension"),
        ("nnodes", 2),
    ],
)
def test_any_other_is_refused_by_name(name, value):
    for read in (lambda: read_settings("m", {name: value}), lambda: EngineArgs(**{name: value})):
        with pytest.raises(ValueError, match=f"does not support vLLM's argument '{name}'"):
            read()


def test_a_token_is_never_shown():
    assert "secret" not in repr(EngineArgs("m", hf_token="secret"))
    with pytest.raises(ValueError, match="one line") as error:
        read_settings("m", {"hf_token": "secret\nmore"})
    assert "secret" not in str(error.value)


def test_engine_args_is_a_dataclass_with_the_settings_defaults():
    args = AsyncEngineArgs("m", seed=3, enable_log_requests=False)
    assert settings_of(args) == Settings(model="m", seed=3) and args.enable_log_requests is False
    assert repr(dataclasses.replace(args, dtype="half")) == (
        "AsyncEngineArgs(model='m', dtype='half', seed=3)"
    )
    args.hf_overrides["a"] = 1
    assert EngineArgs().hf_overrides == {}
    assert pickle.loads(pickle.dumps(args)) == args != AsyncEngineArgs("m", seed=3)


def test_engine_args_from_a_command_line():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--own_flag", type=int)
    parser.add_argument("--port", type=int)  # The server's flags are left to the script.
    assert settings_of(EngineArgs.from_cli_args(parser.parse_args(["--model", "m"]))) == Settings(
        model="m"
    )
    line = "--model m -tp 2 --max_model_len 4k --hf-overrides.a 1 --no-enable-prefix-caching"
    args = parser.parse_args([*line.split(), "--own_flag=7", "--trust-remote-code"])
    assert args.own_flag == 7
    assert settings_of(EngineArgs.from_cli_args(args)) == Settings(
        model="m",
        tensor_parallel_size=2,
        max_model_len=4000,
        hf_overrides={"a": 1},
        enable_prefix_caching=False,
    )


def test_sampling_params_survive_every_kind_of_copy():
    params = SamplingParams(
        logprobs=-1,
        stop=["a"],
        output_kind=RequestOutputKind.DELTA,
        guided_decoding=GuidedDecodingParams(choice=["a"], backend="outlines"),
    )
    assert params.logprobs == -1 and params.structured_outputs.choice == ["a"]
    assert params == params.clone() == copy.deepcopy(params) == pickle.loads(pickle.dumps(params))
    params.clone().stop.append("b")
    assert params.stop == ["a"]


def test_a_bool_counts_as_a_number_of_logprobs():
    params = SamplingParams(logprobs=True, prompt_logprobs=False)
    assert repr(params) == "SamplingParams(logprobs=1, prompt_logprobs=0)"


def test_from_optional_gives_none_the_default():
    params = SamplingParams.from_optional(n=None, top_p=0.5, max_tokens=None, best_of=1)
    assert repr(params) == "SamplingParams(top_p=0.5, max_tokens=None, best_of=1)"
    assert GuidedDecodingParams.from_optional(json=None, backend="outlines") is None
    assert GuidedDecodingParams.from_optional(json=None, regex="a").regex == "a"


@pytest.mark.parametrize(
    "make, fields, named",
    [
        (SamplingParams, {"best_of": 3}, "best_of"),
        (SamplingParams, {"logits_processors": [print]}, "logits_processors"),
        (SamplingParams, {"extra_args": {"a": 1}}, "extra_args"),
        (SamplingParams, {"logprobs": -2}, "logprobs"),
        (SamplingParams, {"output_kind": "delta"}, "output_kind"),
        (SamplingParams, {"stop": "a", "detokenize": False}, "detokenize"),
        (StructuredOutputsParams, {}, "exactly one"),
        (StructuredOutputsParams, {"regex": "a", "choice": ["a"]}, "exactly one"),
        (StructuredOutputsParams, {"regexp": "a"}, "regexp"),
        (BeamSearchParams, {"beam_width": 0, "max_tokens": 1}, "beam_width"),
        (
            BeamSearchParams,
            {"beam_width": 1, "max_tokens": 1, "structured_outputs": 1},
            "structured",
        ),
    ],
)
def test_bad_parameters_are_refused_by_name(make, fields, named):
    with pytest.raises(ValueError, match=named):
        make(**fields)
