"""Write a random-weight checkpoint in a model's real on-disk layout, with a real tokenizer.

    python tests/make_model.py tests/configs/small-qwen3-next.json OUT [--int4 | --exl3] [--seed N]

transformers builds and saves the model, so it is also the oracle for it. The tokenizer and
chat template are SmolLM2's; for a model that sees, six unused special tokens become GLM's image and
video markers. Parameters that start as constants are randomised, since constants hide layout bugs.
--int4 packs the routed experts with the compressed-tensors library (symmetric, groups of 32).
--exl3 replaces them with random 4-bit trellises (mcg codebook). Either writes a twin to
OUT/unpacked for the oracle to load, whose experts hold the same values in fp32.
Needs torch, transformers and, for --int4, compressed-tensors.
"""

import argparse
from pathlib import Path

import torch

from support.checkpoints.real_layout import build, exl3, int4, pack_experts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--int4", dest="pack", action="store_const", const=int4)
    formats.add_argument("--exl3", dest="pack", action="store_const", const=exl3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    build(args.config, args.out)
    if args.pack:
        pack_experts(args.out, args.pack)


if __name__ == "__main__":
    main()
