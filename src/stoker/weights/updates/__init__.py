"""The helper processes of a weight update, which keep its tensors out of the front."""
