"""Has the model fill in a tool's arguments, runs the tool, and gives the model its result."""

import argparse
import json
from typing import Any

from stoker import LLM, EngineArgs, SamplingParams
from stoker.sampling_params import StructuredOutputsParams

CELSIUS = {"Cairo": 31, "Oslo": 4}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": list(CELSIUS)}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "get_temperature", "parameters": PARAMETERS}}]


def get_temperature(city: str) -> str:
    return f"It is {CELSIUS[city]} degrees in {city}."


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    messages: list[dict[str, Any]] = [{"role": "user", "content": "How warm is it in Oslo?"}]

    # The tool's schema constrains the reply, so that even a small model writes valid arguments.
    schema = StructuredOutputsParams(json=PARAMETERS, disable_any_whitespace=True)
    params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=schema)
    arguments = llm.chat(messages, params, tools=TOOLS)[0].outputs[0].text
    result = get_temperature(**json.loads(arguments))
    print(f"Arguments: {arguments!r}")
    print(f"Result: {result!r}")

    function = {"name": "get_temperature", "arguments": arguments}
    call = {"id": "call-1", "type": "function", "function": function}
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "call-1", "content": result})
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=32), tools=TOOLS)
    print(f"Prompt: {output.prompt!r}")
    print(f"Text: {output.outputs[0].text!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
