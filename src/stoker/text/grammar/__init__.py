"""Writes the grammars of structured output and of forced tool calls, for llguidance.

`grammars.py` is the entry. A JSON schema goes through `normalise.py` and then `rewrites.py` before
`lark.py` embeds it in a grammar.
"""
