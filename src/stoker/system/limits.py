"""The resource limits of this process."""

import contextlib
import resource


def allow_many_files() -> None:
    """Raises the soft limit on open files to the hard one, where the system allows that.

    Each request in flight holds a socket, and the usual soft limit is only 1,024.
    """
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
