"""The files that outlast a process: built kernels, and the choices among kernels.

A file ends with a hash of its key and its contents. So one that is cut short, changed, or copied from under another
name or another machine's key counts as absent.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
from pathlib import Path

from ragged_compile import _compat

_SEAL_BYTES = hashlib.sha256().digest_size
_PROCESSOR_FIELDS = "model", "cpu family", "flags", "Features", "CPU part"


@functools.cache
def processor() -> str:
    """Describes this processor. Machines may share a cache, but a build or a timing holds for only one kind."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        if facts := [line for line in first if line.startswith(_PROCESSOR_FIELDS)]:
            return "\n".join(facts)
    return platform.node()


def folder() -> Path:
    """Returns the folder for our files. It is in the user's home, where it outlasts a restart, if that can be written.

    A user who has moved Inductor's caches gets ours beside them.
    """
    of_inductor, is_default = _compat.cache_folder()
    with contextlib.suppress(OSError, RuntimeError):
        own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ragged_compile")
        if is_default and os.access(next(path for path in (own, *own.parents) if path.exists()), os.W_OK):
            return own
    return Path(of_inductor, "ragged")


class CachedFile:
    """The file for one key on this kind of processor.

    `pattern` is the file's name, with braces where the hash of `repr(key)` goes.
    """

    def __init__(self, pattern: str, key: object) -> None:
        self._key = hashlib.sha256(repr((key, processor())).encode())
        self._name = pattern.format(self._key.hexdigest()[:24])

    @property
    def path(self) -> Path:
        """The file's path. It raises `OSError` if Inductor's folder is missing and can't be made."""
        return folder() / self._name

    def _seal(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._key.digest() + contents).digest()

    def read(self) -> bytes | None:
        """Returns the file's contents, or None if it is missing or its hash is wrong."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        contents, seal = stored[:-_SEAL_BYTES], stored[-_SEAL_BYTES:]
        return contents if seal == self._seal(contents) else None

    def write(self, contents: bytes) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:  # Other processes may be writing it too.
            whole = Path(scratch, self.path.name)
            whole.write_bytes(contents + self._seal(contents))
            whole.replace(self.path)
