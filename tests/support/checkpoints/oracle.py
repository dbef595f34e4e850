"""Measures how far Stoker's log-probabilities are from those of transformers, the oracle."""

from itertools import chain

import torch
import transformers

from stoker import SamplingParams
from stoker.ops.builds import choose_build, rounds_to_bfloat16
from support.checkpoints.tiny import MARKERS
from support.files import PROSE_FILE


def by_cpu(exact, rounded):
    """Returns the one of two bounds that holds for a bf16 model on this CPU.

    With BF16 instructions, activations are `rounded` to bf16 as they enter a product, which
    multiplies the error. Other CPUs keep them `exact`. A bound is at most about twice the measured
    error.
    """
    return rounded if rounds_to_bfloat16(choose_build().name) else exact


def oracle_logprobs(model, tokens, **inputs):
    """[position, vocabulary]: the distribution of the token after each position."""
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)


def logprob_errors(llm, oracle, prompt, new_tokens, alternatives=5, **inputs):
    """The error of each reported log-probability: for the prompt, and for decoded tokens."""
    params = SamplingParams(
        seed=1,
        max_tokens=new_tokens,
        ignore_eos=True,
        logprobs=alternatives,
        prompt_logprobs=alternatives,
        logit_bias=dict.fromkeys(marker_ids(oracle.config), -100),
    )
    (result,) = llm.generate([prompt], params, use_tqdm=False)
    made = result.outputs[0]
    want = oracle_logprobs(oracle, result.prompt_token_ids + made.token_ids[:-1], **inputs)
    found = [
        [abs(entry.logprob - row[token].item()) for token, entry in table.items()]
        for table, row in zip(result.prompt_logprobs[1:] + made.logprobs, want, strict=True)
    ]
    return [torch.tensor([*chain(*part)]) for part in (found[:-new_tokens], found[-new_tokens:])]


def marker_ids(config):
    """Tokens that the oracle would take for part of an image."""
    ids = [getattr(config, name) for name in MARKERS if hasattr(config, name)]
    return [token for token in ids if token < config.get_text_config().vocab_size]


def prose_tokens(folder, tokens=401):
    return transformers.AutoTokenizer.from_pretrained(folder)(PROSE_FILE.read_text()).input_ids[
        :tokens
    ]


def mean_error_on_prose(llm, oracle, folder, label, new_tokens=64):
    """Prints the mean errors of the prompt and of the decoded tokens, and returns the larger."""
    prompt = prose_tokens(folder)
    in_prompt, decoded = logprob_errors(llm, oracle, prompt, new_tokens, alternatives=0)
    print(f"{label}: mean error {in_prompt.mean():.5f} on prose, {decoded.mean():.5f} decoded")
    assert len(in_prompt) == 400
    return torch.maximum(in_prompt.mean(), decoded.mean())
