"""Parses a reply into reasoning, text and tool calls as it is generated.

`parser.py` is the entry, and `scanner.py` explains how the code here waits for more text.
"""
