"""Files that have no name, and so go away with the process that made them."""

import tempfile
from typing import IO


def scratch_file() -> IO[bytes]:
    """Returns an empty file in the temporary folder, or in /dev/shm if none can be written."""
    try:
        return tempfile.TemporaryFile(prefix="stoker-")
    except OSError:  # A container's root may be read-only.
        return tempfile.TemporaryFile(prefix="stoker-", dir="/dev/shm")
