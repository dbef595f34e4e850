"""Renders a conversation into a prompt with the model's chat template.

`template.py` is the entry. It normalises the request's messages into turns (`turns.py`), finds out
what the template supports (`probes.py`), and adapts the turns and the tools that it does not
(`history.py` and `tool_lists.py`).
"""
