"""Tells the user about a compile that takes long: on a line that counts up, or else in one line of the log."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("ragged_compile")

QUIET_SECONDS = 2.0
_SILENCE = "RAGGED_COMPILE_QUIET"


def _is_watched() -> bool:
    """Tells whether a person sees stderr as it is written, on a terminal or in a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    """The time that one call spends compiling, and the one line that tells of it."""

    def __init__(self, subject: str) -> None:
        self.seconds, self._subject, self._depth, self._has_told, self._is_open = 0.0, subject, 0, False, False

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Counts the block as compiling. Blocks may nest."""
        start, has_ended = time.perf_counter() - self.seconds, threading.Event()
        ticker = threading.Thread(target=self._tick, args=(start, has_ended), name="ragged-progress", daemon=True)
        self._depth += 1
        if self._depth == 1 and log.isEnabledFor(logging.WARNING) and os.environ.get(_SILENCE, "0") in ("", "0"):
            ticker.start()
        try:
            yield
        finally:
            self._depth -= 1
            self.seconds = time.perf_counter() - start
            has_ended.set()
            if ticker.ident:
                ticker.join()

    def _tick(self, start: float, has_ended: threading.Event) -> None:
        pause = max(0.0, QUIET_SECONDS - (time.perf_counter() - start))
        while not has_ended.wait(pause):
            if _is_watched():
                self._is_open = True
                self._draw(f"compiling {self._subject}, {time.perf_counter() - start:.0f} s")
            elif not self._has_told:
                log.warning("ragged_compile: compiling %s for this kind of call; later calls won't wait", self._subject)
            self._has_told, pause = True, 1.0

    def _draw(self, text: str, end: str = "") -> None:
        print(f"\rragged_compile: {text}", end=end, file=sys.stderr, flush=True)

    def close(self) -> None:
        """Ends the line, if one was begun."""
        if self._is_open:
            self._draw(f"compiled {self._subject} in {self.seconds:.0f} s", "\n")
