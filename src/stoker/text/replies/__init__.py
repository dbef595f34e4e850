"""Parses a reply into reasoning, text and tool calls as it arrives."""
