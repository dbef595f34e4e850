"""Tells an exception that belongs to one request from one that ends the worker."""

import contextlib
import errno
import traceback
from collections.abc import Iterator
from pathlib import Path

from stoker.schedule.sequence import Sequence

# A device reports its faults as `RuntimeError`, in whichever call comes next, and never as these.
_HARMLESS = (MemoryError, ValueError, LookupError, TypeError, ArithmeticError)


@contextlib.contextmanager
def fail_only(*sequences: Sequence, on_device: bool) -> Iterator[None]:
    """Guards work that only these requests need. An exception ends them, and the step goes on.

    If the work calls ops, an exception that may have left the device unusable goes through.
    """
    try:
        yield
    except Exception as error:
        if on_device and not isinstance(error, _HARMLESS) and not is_out_of_memory(error):
            raise
        for sequence in sequences:
            sequence.fault = sequence.fault or one_line(error)


def is_out_of_memory(error: Exception) -> bool:
    """Knows the errors of `mmap`, of torch on a GPU, and of torch on the CPU."""
    return (
        getattr(error, "errno", None) == errno.ENOMEM
        or type(error).__name__ == "OutOfMemoryError"
        or "can't allocate memory" in str(error)
    )


def one_line(error: BaseException) -> str:
    """Describes the first of a chain of exceptions, and where Stoker's own code last was."""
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
