"""Parts share the device while they compile and check. One that takes times waits until it has the device alone."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_VARIABLE = "GPU_CHECK_LOCK"


@contextlib.contextmanager
def sharing_the_device(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `subprocess.run` that hand the lock to a part."""
    with (folder / "device.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield {"pass_fds": [lock.fileno()], "env": os.environ | {_VARIABLE: str(lock.fileno())}}
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a compiler's workers may outlive the part


def take_the_device() -> None:
    """For the rest of this part. Its share is given up first, so two that wait don't block each other."""
    if _VARIABLE in os.environ:
        fcntl.flock(int(os.environ[_VARIABLE]), fcntl.LOCK_EX)
