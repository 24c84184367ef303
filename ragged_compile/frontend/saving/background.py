"""Compiles in another process, while this one's calls run eagerly.

A thread wouldn't do. Tracing holds the GIL, sets flags that the whole process reads, and rewinds the random state.
"""

import atexit
import collections
import contextlib
import copy
import enum
import os
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.frontend.saving.bundle import Bundle
from ragged_compile.frontend.saving.modes import Modes
from ragged_compile.frontend.saving.store import Store

Job = Callable[[Any, Any], Store]  # A job compiles for one call's args and kwargs.

_COMPILING = Remark(Reason.COMPILING, "the call ran eagerly while its graph compiles")
_MOST_ATTEMPTS, _MOST_UNUSED, _MOST_SECONDS = 3, 32, 3600
_WORKER = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {} import serve; serve()"


def _work(job: Job, modes: Modes, arguments: Any, file: IO[bytes]) -> None:
    """Runs the job in the other process, and writes a `Bundle` to `file`, or else the reason why there is none."""
    outcome: Bundle | str
    try:
        warnings.simplefilter("ignore")  # The parent's later calls will give the same warnings.
        # Nothing is recorded, as a thread that wasn't forked may have held the ledger's lock.
        with modes.entered(), running.unrecorded():
            frames, causes = job(*arguments).export()
        outcome = Bundle.of(frames) if frames else next(iter(causes), "Dynamo couldn't trace it")
    except Exception as error:
        outcome = str(error) if isinstance(error, _compat.Unportable) else first_line(error)
    pickle.dump(outcome, file)
    file.flush()


def serve() -> None:
    """Reads a job from stdin and runs it. This is the main function of a spawned process."""
    with open(sys.argv[1], "wb") as file:
        job, modes, arguments = pickle.load(sys.stdin.buffer)
        _work(job, modes, arguments, file)


def _can_fork() -> bool:
    return sys.platform == "linux" and not torch.cuda.is_initialized()


def _let_go_of_connections() -> None:
    """Points the inherited sockets, pipes and standard streams at the null device.

    Otherwise a server's client that waits for the end of its response would wait for this process too.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if number <= 2 or stat.S_ISSOCK(mode := os.fstat(number).st_mode) or stat.S_ISFIFO(mode):
                os.dup2(null, number)


def _forked(job: Job, arguments: Any, file: IO[bytes]) -> Callable[[], object]:
    """Starts the job in a forked process, and returns a function that waits for it."""
    with _compat.between_compiles() as is_free, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not is_free:
            raise BlockingIOError
        child = os.fork()  # The warning that is ignored here is about the other threads.
    if child:
        return lambda: _wait_for(child)
    try:
        _let_go_of_connections()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS)
        os.nice(5)
        # The job needs a new thread. This one's OpenMP workers weren't forked, so its first parallel op would hang.
        # The thread is made here, since Python 3.13 can't start one that was made before the fork.
        worker = threading.Thread(target=_work, args=(job, Modes.now(), arguments, file))
        worker.start()
        worker.join()
    finally:
        os._exit(0)


def _wait_for(child: int) -> None:
    """Waits for the child, and kills it if this process exits first."""
    parent = os.getpid()

    def stop() -> None:
        if os.getpid() == parent:  # A worker that was forked meanwhile inherits this handler.
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)

    atexit.register(stop)
    with contextlib.suppress(ChildProcessError):  # A server may reap its own children.
        os.waitpid(child, 0)
    atexit.unregister(stop)


def _spawned(job: Job, arguments: Any, file: IO[bytes]) -> Callable[[], object]:
    """Returns a function that runs the job in a new Python process and waits for it."""
    given = job, Modes.now(), copy.deepcopy(arguments)  # They are copied, as the call may change a cache.

    def run() -> None:
        command = [sys.executable, "-c", _WORKER.format(__name__), file.name]
        text = pickle.dumps(sys.path) + pickle.dumps(given)
        if (done := subprocess.run(command, input=text, capture_output=True, timeout=_MOST_SECONDS)).returncode:
            raise RuntimeError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])

    return run


def kind_of(arguments: Any) -> str:
    """Describes a call's arguments and modes, so that calls with equal descriptions are likely to share a graph."""

    def kind(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.dtype, [min(size, 2) for size in leaf.shape]
        return leaf if isinstance(leaf, str | int | enum.Enum) else type(leaf).__name__

    leaves, structure = _compat.tree_flatten(arguments)
    return repr((list(map(kind, leaves)), str(structure), Modes.now()))


class Background:
    """The background compiles of one function, of which one runs at a time.

    A call that comes meanwhile isn't queued. The next call of its kind will start a compile.
    """

    def __init__(self, store: Store, make_job: Callable[[], Job]) -> None:
        self._store, self._make_job, self._lock = store, make_job, threading.Lock()
        self._waiter: threading.Thread | None = None
        self._attempts: collections.Counter[str] = collections.Counter()
        self._failures: dict[str, str] = {}
        # This is the id of the arguments that the latest compile is for. It is None if their call raised.
        self._starter: int | None = None

    def note_success(self, arguments: Any) -> None:
        """Forgets the attempts for a kind of call, once a compiled graph has served one."""
        self._attempts.pop(kind_of(arguments), None)

    def note_error(self, arguments: Any) -> None:
        """Forgets a compile whose own call raised, since it says nothing about other calls of that kind."""
        with self._lock:
            if self._starter == id(arguments):
                self._starter = None
                self._attempts.pop(kind := kind_of(arguments), None)
                self._failures.pop(kind, None)

    def submit(self, arguments: Any) -> Remark:
        """Starts a compile for this call unless one is running. Returns the remark on why the call runs eagerly."""
        kind = kind_of(arguments)
        with self._lock:
            if kind in self._failures:
                detail = f"this kind of call can't compile in the background: {self._failures[kind]}"
                return Remark(Reason.NOT_SAVED, detail)
            if not (self._waiter and self._waiter.is_alive()):
                self._attempts[kind] += 1
                try:
                    self._start(kind, arguments)
                except BlockingIOError:  # Another thread is compiling, or there is no room for a process.
                    self._attempts[kind] -= 1
                except Exception as error:
                    self._failures[kind] = first_line(error)
        return _COMPILING

    def _start(self, kind: str, arguments: Any) -> None:
        if self._attempts[kind] > _MOST_ATTEMPTS or len(self._attempts) > _MOST_UNUSED:
            raise RuntimeError("each graph that was compiled for it missed the next call")
        self._starter = id(arguments)
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        wait = (_forked if _can_fork() else _spawned)(self._make_job(), arguments, file)
        self._waiter = threading.Thread(
            target=self._collect, args=(kind, wait, file), name="ragged-background", daemon=True
        )
        self._waiter.start()

    def _collect(self, kind: str, wait: Callable[[], object], file: IO[bytes]) -> None:
        """Waits for the process, and then installs its bundle or records its failure."""
        try:
            with file:
                wait()
                file.seek(0)
                outcome = pickle.load(file)
        except Exception as error:
            outcome = f"its process failed ({first_line(error)})"
        if isinstance(outcome, Bundle):
            outcome.install(self._store)
            return
        with self._lock:
            if self._starter:
                self._failures[kind] = outcome
