"""Beam search finds what a plain search over transformers' logits finds."""

import pytest
import torch

from stoker.sampling_params import BeamSearchParams
from support.checkpoints.tiny import END

PROMPTS = [list(b"Once upon a time, in a land"), [7]]


@torch.no_grad()
def plain_search(oracle, prompt, params):
    """Returns the best beams' tokens and logprobs. It never stops early."""
    running, ended = [(prompt, 0.0)], []
    for _ in range(params.max_tokens):
        candidates = []
        for tokens, total in running:
            logprobs = oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            best = params.allowed_token_ids or logprobs.topk(2 * params.beam_width).indices.tolist()
            for token in best:
                is_end = token == END and not params.ignore_eos
                beam = [*tokens, token], total + logprobs[token].item()
                (ended if is_end else candidates).append(beam)
        running = sorted(candidates, key=lambda beam: -beam[1])[: params.beam_width]

    def cost(beam):
        return -beam[1] / (len(beam[0]) - len(prompt)) ** params.length_penalty

    return sorted(ended + running, key=cost)[: params.beam_width]


@pytest.mark.parametrize(
    "options",
    [
        {"beam_width": 12, "max_tokens": 3},  # needs more alternatives than `max_logprobs` allows
        {"allowed_token_ids": [1, 2, END], "length_penalty": 0.0},
        {"allowed_token_ids": [1, 2, END], "length_penalty": 1.0},
        {"allowed_token_ids": [1, 2, END], "ignore_eos": True},
    ],
)
def test_the_beams_are_those_of_a_plain_search(llm, tiny_and_oracle, options):
    params = BeamSearchParams(**{"beam_width": 3, "max_tokens": 7} | options)
    outputs = llm.beam_search(PROMPTS, params)
    assert outputs == llm.beam_search(PROMPTS, params, concurrency_limit=1)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = plain_search(tiny_and_oracle[1], prompt, params)
        for beam, (tokens, total) in zip(output.sequences, expected, strict=True):
            assert (beam.tokens, beam.cum_logprob) == (tokens, pytest.approx(total, abs=1e-3))
            steps = zip(tokens[len(prompt) :], beam.logprobs, strict=True)
            assert sum(table[token].logprob for token, table in steps) == pytest.approx(
                total, abs=1e-3
            )
            has_ended = tokens[-1] == END and not params.ignore_eos
            assert beam.finish_reason == ("stop" if has_ended else "length")


def test_beams_end_with_the_context(llm):
    (output,) = llm.beam_search("a" * 510, BeamSearchParams(2, 50, ignore_eos=True))
    assert [len(beam.tokens) for beam in output.sequences] == [512, 512]
    assert output.sequences[0].text.startswith("a" * 510)
