"""The front's side of generation. `engine.py` describes the way to the workers and back."""
