"""Starts one rank: it declares the model, sizes memory, opens a backend, loads and captures."""
