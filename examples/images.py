"""Asks a vision model about an image."""

import argparse

import PIL.Image

from stoker import LLM, EngineArgs, SamplingParams


def main(args: argparse.Namespace) -> None:
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    content = [
        {"type": "image_pil", "image_pil": PIL.Image.open(args.image)},
        {"type": "text", "text": "What is in this image?"},
    ]
    params = SamplingParams(temperature=0, max_tokens=16)
    (output,) = llm.chat([{"role": "user", "content": content}], params)
    print(f"Prompt: {output.prompt!r}")
    print(f"Text: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("image", help="an image file")
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    main(parser.parse_args())
