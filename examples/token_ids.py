"""Applies the chat template and tokenises by hand, so that the model sees only token ids."""

import argparse

from stoker import LLM, EngineArgs, SamplingParams, TokensPrompt


def main(args: argparse.Namespace) -> None:
    llm = LLM(**vars(args))
    tokenizer = llm.get_tokenizer()
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = TokensPrompt(prompt_token_ids=tokenizer.encode(text, add_special_tokens=False))

    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=12, detokenize=False))
    token_ids = output.outputs[0].token_ids
    print(f"Tokens: {token_ids}")
    print(f"Text: {tokenizer.decode(token_ids, skip_special_tokens=True)!r}")


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args())
