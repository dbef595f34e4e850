"""Conversations, chat templates, tokenizers and replies to parse."""
