"""Weight updates: how new weights are staged, checked and then loaded by every replica."""
