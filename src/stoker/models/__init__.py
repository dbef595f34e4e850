"""The models. Each family is one file in `families/`, and the rest is what they share.

The front process reads configs through this package, so nothing in it may import NumPy.
"""
