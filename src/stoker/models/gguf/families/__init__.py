"""Each file lists as `FAMILIES` the values of `general.architecture` that it serves.

Name a file after such a value, or after its beginning, so that a start imports no other.
"""
