"""vLLM's import path for log-probabilities."""

from stoker.engine.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
