"""Turns the texts of a pooling request into prompts, and their results into scores.

The HTTP routes and the Python methods both prepare their inputs here, so they agree to the bit.
"""
