"""OpenAI's Responses dialect.

Its conversation is a list of *items*: messages, reasoning, tool calls and their outputs. A response
has the id `resp_KEY`, and the ids of its items contain the same key.
"""
