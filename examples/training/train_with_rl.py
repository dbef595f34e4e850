"""Trains a small model by reinforcement learning on a CPU, with Stoker making the rollouts.

The toy reward is the share of a reply's characters that are digits. TRL's client drives the server,
and the new weights travel over Gloo, since TRL's own transfer needs NCCL.

    pip install 'stoker[distributed]' trl
    stoker serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-control-routes &
    python examples/training/train_with_rl.py
"""

import argparse
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import requests
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from trl.generation.async_vllm_client import AsyncVLLMClient

PROMPTS = ["The answer is", "It happened in"]
GROUP_SIZE = 12  # rollouts for each prompt
NEW_TOKENS = 8
LEARNING_RATE = 3e-5


class Rollout(NamedTuple):
    prompt: list[int]
    reply: list[int]
    reward: float


class Trainer:
    def __init__(self, url: str, model: str) -> None:
        """The server must run on this machine, and serve the same model."""
        PartialState()  # TRL's log needs this.
        self.client = AsyncVLLMClient(url, timeout=120)
        self.client.wait_for_server_ready()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)
        self._join_server()

    def step(self, seed: int) -> float:
        """Makes one update, and returns the mean reward before it."""
        groups = [self._roll_out(prompt, seed) for prompt in PROMPTS]
        for group in groups:
            torch.autograd.backward(self._loss(group))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._send_weights()
        rewards = [rollout.reward for group in groups for rollout in group]
        return sum(rewards) / len(rewards)

    def close(self) -> None:
        dist.destroy_process_group()

    def _join_server(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host, port = probe.getsockname()
        size = 1 + self.client.get_world_size()
        info = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        # The server answers only once the group has met, so the request needs a thread.
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(self.client.init_weight_transfer_engine, info)
            dist.init_process_group("gloo", f"tcp://{host}:{port}", world_size=size, rank=0)
            joined.result()

    def _roll_out(self, prompt: str, seed: int) -> list[Rollout]:
        body: dict[str, Any] = {"prompt": prompt, "n": GROUP_SIZE, "seed": seed, "temperature": 1}
        body |= {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True}
        reply = requests.post(f"{self.client.server_url}/v1/completions", json=body, timeout=120)
        reply.raise_for_status()
        return [
            Rollout(choice["prompt_token_ids"], choice["token_ids"], digit_share(choice["text"]))
            for choice in reply.json()["choices"]
        ]

    def _loss(self, group: list[Rollout]) -> torch.Tensor:
        """As in GRPO, a rollout's advantage compares its reward with those of its group."""
        rewards = torch.tensor([rollout.reward for rollout in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        tokens = torch.tensor([rollout.prompt + rollout.reply for rollout in group])
        logits: torch.Tensor = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])
        return -(advantages[:, None, None] * logprobs).mean()

    def _send_weights(self) -> None:
        parameters = dict(self.model.named_parameters())
        info = {
            "names": list(parameters),
            "dtype_names": ["bfloat16"] * len(parameters),
            "shapes": [list(each.shape) for each in parameters.values()],
        }
        self.client.pause()
        self.client.start_weight_update()
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(self.client.update_weights, info)
            for parameter in parameters.values():
                dist.broadcast(parameter.detach().bfloat16(), src=0)
            received.result()
        self.client.finish_weight_update()
        self.client.resume()


def digit_share(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    trainer = Trainer(arguments.url, arguments.model)
    for step in range(arguments.steps):
        print(f"step {step}: mean reward {trainer.step(seed=step):.3f}", flush=True)
    trainer.close()


if __name__ == "__main__":
    main()
