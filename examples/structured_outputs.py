"""Constrains replies to a choice, a regular expression, a JSON schema and a grammar."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams
from stoker.sampling_params import StructuredOutputsParams

PET = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dog"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
    },
    "required": ["kind", "age"],
    "additionalProperties": False,
}
SUM = """
root ::= digit " + " digit
digit ::= [0-9]
"""
CASES = {
    "Choice": ("The film was wonderful. Mood:", StructuredOutputsParams(choice=["good", "bad"])),
    "Regex": ("Call me on", StructuredOutputsParams(regex="[0-9]{3}-[0-9]{4}")),
    "JSON": ("My pet, as JSON:", StructuredOutputsParams(json=PET, disable_any_whitespace=True)),
    "Grammar": ("A sum that makes seven:", StructuredOutputsParams(grammar=SUM)),
}


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    for name, (prompt, constraint) in CASES.items():
        params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=constraint)
        (output,) = llm.generate(prompt, params, use_tqdm=False)
        print(f"{name}: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
