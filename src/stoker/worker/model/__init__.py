"""One rank's part of a model: its tensors, its number formats, its manifest and its memory."""
