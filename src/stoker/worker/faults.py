"""Tells an exception that belongs to one request from one that ends the worker."""

import traceback
from pathlib import Path


def one_line(error: BaseException) -> str:
    """The first of a chain of exceptions, and where Stoker's own code last was."""
    places = traceback.extract_tb(error.__traceback__)
    while cause := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = cause
        places += traceback.extract_tb(error.__traceback__)
    text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    package = Path(__file__).parent.parent
    for place in reversed(places):
        if (path := Path(place.filename)).is_relative_to(package):
            return f"{text.removesuffix(': ')} (at {path.relative_to(package)}:{place.lineno})"
    return text
