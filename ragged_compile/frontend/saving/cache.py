"""The folder in which compiled frames are kept for later processes, each as a saved program of its own.

A file's name begins with a key, which covers the software, the machine, the options and the model's structure. Whether
a frame fits a call is then settled by its guards, as for a program that the user loads.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.frontend.saving import archive, setting
from ragged_compile.frontend.saving.graphs import Stored
from ragged_compile.integrations import depyf
from ragged_compile.kernels import disk_cache
from ragged_compile.kernels.cpu import compiler
from ragged_compile.passes import rules

log = logging.getLogger("ragged_compile")

VARIABLE = "RAGGED_COMPILE_CACHE"
MOST_BYTES, MOST_FOR_A_KEY = 1 << 30, 24
_WORDS = dict.fromkeys(("0", "off", "false", "no"), False) | dict.fromkeys(("", "1", "on", "true", "yes"), True)


def _newest_first(paths: Iterator[Path]) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):  # Another process may have just removed it.
            found.append((path, path.stat()))
    return sorted(found, key=lambda pair: -pair[1].st_mtime_ns)


def key_for(code: str, modules: Sequence[nn.Module], options: Options) -> str:
    """Returns the key of the frames that were compiled from this code, for such modules, in a process like this one."""
    tools = compiler.setting(), compiler.find() is None, sorted(rules.DECLARED.items())
    facts = code, setting.software(()), setting.machine(), options.for_programs, setting.structure(modules), tools
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class Cache:
    """One folder of cached frames. No failure to read or write it reaches the caller, who can always compile."""

    def __init__(self, root: Path) -> None:
        self.folder = root.expanduser().absolute() / "programs"

    @staticmethod
    def named(option: bool | str) -> "Cache | None":
        """Returns the cache that the option `cache` names, or None if it is off. True asks the environment."""
        given = os.environ.get(VARIABLE, "")
        choice = _WORDS.get(given.lower(), given) if option is True else option
        return Cache(disk_cache.folder() if choice is True else Path(choice)) if choice else None

    @staticmethod
    def for_calls(options: Options) -> "Cache | None":
        """Returns the cache that a call may use now, or None if its frames must be traced and can't be kept."""
        needs_the_trace = options.check or depyf.is_dumping() or torch.compiler.config.force_disable_caches
        if needs_the_trace or not _compat.features.SAVING.is_on or _compat.has_patched_tensor_methods():
            return None
        try:
            cache = Cache.named(options.cache)
            if cache and (exposed := cache._exposed_folder()):
                running.report(Remark(Reason.CACHE_REFUSED, f"others can write to {exposed}, so nothing is cached"))
                return None
        except (OSError, RuntimeError) as error:
            log.info("there is no cache (%s)", first_line(error))
            return None
        return cache

    def _exposed_folder(self) -> Path | None:
        """Makes the folder. A cached frame is code, so this returns any part of it that another user could change."""
        for folder in self.folder.parent, self.folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            facts = folder.stat()
            is_open = facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if os.name == "posix" and (is_open or facts.st_uid != os.geteuid()):
                return folder
        return None

    def frames(self, key: str, passed_over: set[str]) -> Iterator[Stored]:
        """Yields the whole, current frames of a key, the latest used first, but no file in `passed_over`."""
        for path, _ in _newest_first(self.folder.glob(f"{key}-*.ragged")):
            if path.name in passed_over:
                continue
            try:
                manifest, pickled = archive.read(path)
                now = setting.software(manifest["software"])
                is_current = manifest["key"] == key and not setting.first_difference(manifest["software"], now, now)
                stored = pickle.loads(pickled) if is_current else None
            except Exception as error:
                log.info("a cached graph can't be read (%s)", first_line(error))
                self.remove(path.name)
                continue
            if stored:
                yield stored._replace(file=path.name)

    def note_use(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def add(self, key: str, stored: Stored, label: str) -> str:
        """Writes a frame, removes the least recently used ones that are past a bound, and returns the file's name."""
        name = f"{key}-{stored.frame.identity}.ragged"
        manifest = {"key": key, "model": label, "software": setting.software(stored.packages)}
        archive.write(self.folder / name, manifest, pickle.dumps(stored))
        total = of_this_key = 0
        for path, facts in self.files():
            total, of_this_key = total + facts.st_size, of_this_key + path.name.startswith(key)
            if total > MOST_BYTES or (path.name.startswith(key) and of_this_key > MOST_FOR_A_KEY):
                self.remove(path.name)
        return name

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """Lists our files, with those that a killed process left half written, the latest used first."""
        return _newest_first(self.folder.glob("*.ragged*"))

    def entries(self) -> list[dict[str, Any]]:
        """Describes each file for the command's listing."""
        found = []
        for path, facts in self.files():
            try:
                model = str(archive.read(path)[0].get("model"))
            except (OSError, ValueError):
                model = "(damaged)"
            found.append({"file": path.name, "model": model, "bytes": facts.st_size, "used": facts.st_mtime})
        return found
