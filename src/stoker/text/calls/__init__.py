"""Tool calls: the parser's steps that read and recover them, and their arguments' grammars."""
