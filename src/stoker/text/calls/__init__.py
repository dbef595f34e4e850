"""The steps of the reply parser that read tool calls, and recover them when the model slips."""
