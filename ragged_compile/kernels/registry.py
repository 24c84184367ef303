"""Chooses the kernel for a call, by measurement.

A `Family` lists the kernels for one op, and an oracle. The first call of each configuration and size class drops the
kernels that refuse it, checks the rest against the oracle, and times those that pass. The winner is kept for the life
of the process, and on disk for later ones.
"""

import abc
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, UnavailableError, first_line
from ragged_compile.kernels import cuda, disk_cache
from ragged_compile.kernels.cpu import build

log = logging.getLogger("ragged_compile")

FIXED_ORDER = False  # Tests set it, since kernels round differently and a timing may pick any of them.
_MOST_ROUNDS, _LEAST_ROUNDS, _SECONDS = 15, 2, 0.12  # These bound one timing.
_TIE = 1.04  # Kernels this close can't be told apart, and the first is taken.
_NOISE = 1.5  # After n rounds, a kernel that trails the best by a share of _NOISE / n sits out the rest.

KernelCall = TypeVar("KernelCall")
_families: list["Family[Any]"] = []
_adopted: dict[str, str] = {}  # A saved program brought these choices, which were checked where it was made.


def is_order_fixed() -> bool:
    """Tells whether kernels are taken in their listed order, untimed, as in tests and torch's deterministic mode."""
    return FIXED_ORDER or torch.are_deterministic_algorithms_enabled()


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Tells whether two results match wherever `expected` is finite, with room for rounding and TF32 but no more."""
    if not actual.numel():
        return actual.shape == expected.shape
    if not (actual.is_floating_point() or actual.is_complex()):
        return _holds((actual == expected).all())
    finite = expected.isfinite()
    error = torch.where(finite, actual - expected, 0).abs().max()
    tolerance = 5e-2 if actual.dtype.itemsize < 4 else 5e-3
    return _holds(error <= tolerance * expected.where(finite, 0).abs().max())


def _holds(condition: Tensor) -> bool:
    gpu = cuda.of(condition.device)
    return gpu.holds(condition) if gpu else bool(condition)


class Kernel(abc.ABC, Generic[KernelCall]):
    """One implementation of an op."""

    name: str

    def refusal(self, call: KernelCall) -> str | None:
        """Returns why this kernel can't serve the call, with the remedy, or None if it can."""
        return None

    def reluctance(self, call: KernelCall) -> str | None:
        """Returns why this kernel should serve only if the user names it, as when it needs a long build first."""
        return None

    def is_last_resort(self, call: KernelCall) -> bool:
        """Tells whether this kernel is too slow to be worth timing, and serves only where no other does."""
        return False

    @abc.abstractmethod
    def run(self, call: KernelCall) -> Any:
        """Computes the call. It may be run several times on one call, so it must change nothing but its results."""


class FunctionKernel(Kernel[KernelCall]):
    """A kernel that serves every call, and so is only a function."""

    def __init__(self, name: str, function: Callable[[KernelCall], Any]) -> None:
        self.name, self._function = name, function

    def run(self, call: KernelCall) -> Any:
        return self._function(call)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kernel that serves a kind of call, and why the others don't."""

    kernel: Any
    passed_over: dict[str, str]  # It has a reason for each kernel's name.
    faults: tuple[Remark, ...] = ()
    is_last_resort: bool = False


@dataclasses.dataclass(eq=False)
class Family(Generic[KernelCall]):
    """The kernels for one op, with the functions by which the registry tells its calls apart and checks a kernel."""

    name: str
    kernels: Sequence[Kernel[KernelCall]]  # Where nothing is timed, the first one that serves a call is taken.
    oracle: Kernel[KernelCall]  # It is the op's plain definition, and serves if no other kernel does.
    device: Callable[[KernelCall], torch.device]
    # It gives all that a kernel's refusal or correctness can depend on, with the same `repr` in every process.
    configuration: Callable[[KernelCall], Hashable]
    is_right: Callable[[Kernel[KernelCall], KernelCall], bool]  # It runs a kernel, and compares it with the oracle.
    size_class: Callable[[KernelCall], Hashable] = lambda call: None  # Calls of one class share their fastest kernel.
    trial: Callable[[KernelCall], KernelCall] = lambda call: call  # It cuts a large call down for checks and timings.

    def __post_init__(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self._faults: dict[Hashable, Remark | None] = {}  # By kernel and configuration. It is None if the check passed.
        _families.append(self)

    def run(self, call: KernelCall) -> Any:
        return self.run_from(self.choose(call), call)[1]

    def run_from(self, choice: Choice, call: KernelCall, named: str = "auto") -> tuple[Choice, Any]:
        """Runs the chosen kernel, and hands over to the next one if it fails. Returns the one that ran, and its result.

        A kernel that has passed its check may still meet one of its library's limits on a later, larger call.
        """
        while True:
            try:
                return choice, choice.kernel.run(call)
            except Exception as error:
                gpu = cuda.of(self.device(call))
                if choice.kernel is self.oracle or (gpu and gpu.is_capturing()):
                    raise
                self._drop(choice.kernel, self.configuration(call), error, named)
                choice = self.choose(call, named)

    def _drop(self, kernel: Kernel[KernelCall], configuration: Hashable, error: Exception, named: str = "") -> None:
        """Keeps a kernel that raised from serving this configuration again. Errors that aren't its fault go on."""
        if isinstance(error, torch.OutOfMemoryError | UnavailableError | Warning):
            raise error
        fault = f"the {kernel.name} kernel failed ({first_line(error)})"
        if kernel.name == named:
            raise UnavailableError(f"{fault}. kernel='auto' picks one that works.") from error
        self._faults[kernel.name, configuration] = Remark(Reason.KERNEL_FAILED, f"{fault}, in {self.name}")
        self._choices = {key: choice for key, choice in self._choices.items() if choice.kernel is not kernel}

    def choose(self, call: KernelCall, named: str = "auto") -> Choice:
        """Returns the choice for this kind of call, and makes it on first use. `named` is the `kernel` option."""
        is_fixed = is_order_fixed()
        key = self.configuration(call), self.size_class(call), torch.get_num_threads(), named, is_fixed
        choice = self._choices.get(key)
        if choice is None:
            gpu = cuda.of(self.device(call))
            if gpu and gpu.is_capturing():  # Nothing can be checked or timed during a capture.
                passed = (k for k in self.candidates(call, named)[0] if (k.name, key[0]) in self._faults)
                return Choice(next(passed, self.oracle), {})
            # A lock here would be held across a GPU's turn, so there is none. Racing threads all take the first choice.
            timing_key = key[:3] if running.may_wait() and not is_fixed else None
            choice = self._adopt(call, named, key) or self._settle(call, named, timing_key)
            choice = self._choices.setdefault(key, choice)
        for fault in choice.faults:
            running.report(fault)
        return choice

    def candidates(self, call: KernelCall, named: str = "auto") -> tuple[list[Kernel[KernelCall]], dict[str, str]]:
        """Returns the kernels that may serve the call, with a named one first, and why each of the others can't."""
        willing: list[Kernel[KernelCall]] = []
        passed_over, configuration = {}, self.configuration(call)
        for kernel in sorted(self.kernels, key=lambda kernel: kernel.name != named):
            why, fault = kernel.refusal(call), self._faults.get((kernel.name, configuration))
            if why and kernel.name == named:
                raise UnavailableError(
                    f"kernel={named!r} can't serve this call: {why}. kernel='auto' picks one that can."
                )
            if not why and kernel.name != named:
                why = kernel.reluctance(call)
            why = why or (fault.detail if fault else None)
            if why:
                passed_over[kernel.name] = why
            else:
                willing.append(kernel)
            if kernel.name == named and not why:  # Asking the others might start a build.
                break
        return willing, passed_over

    def _adopt(self, call: KernelCall, named: str, key: Hashable) -> Choice | None:
        """Returns the choice that a saved program brought for this key, if its kernel is willing here."""
        if (name := _adopted.get(repr((self.name, key)))) is None:
            return None
        willing, passed_over = self.candidates(call, named)
        return next((Choice(kernel, passed_over) for kernel in willing if kernel.name == name), None)

    def _settle(self, call: KernelCall, named: str, timing_key: Hashable | None) -> Choice:
        """Finds the fastest kernel that passes its check, or with no `timing_key` the first one."""
        if named == self.oracle.name:
            return Choice(self.oracle, {})
        trial, configuration, chosen, slower = self.trial(call), self.configuration(call), None, dict[str, str]()
        while chosen is None:
            willing, passed_over = self.candidates(call, named)
            rivals = [kernel for kernel in willing if not kernel.is_last_resort(call)]
            if timing_key is None or len(rivals) < 2:
                first = next(iter(rivals or willing), self.oracle)
                chosen = first if first is self.oracle or self._passes(first, trial, configuration, named) else None
            else:
                chosen, slower = self._fastest(rivals, trial, configuration, timing_key)
        log.info("chose the %s kernel for %s, %s", chosen.name, self.name, configuration)
        faults = (self._faults.get((name, configuration)) for name in passed_over)
        return Choice(chosen, passed_over | slower, tuple(filter(None, faults)), chosen.is_last_resort(call))

    def _passes(self, kernel: Kernel[KernelCall], trial: KernelCall, configuration: Hashable, named: str = "") -> bool:
        """Tells whether a kernel agrees with the oracle. It is checked once for each configuration."""
        if (key := (kernel.name, configuration)) not in self._faults:
            try:
                wrong = Remark(
                    Reason.KERNEL_FAILED, f"the {kernel.name} kernel disagrees with the oracle, in {self.name}"
                )
                self._faults[key] = None if self.is_right(kernel, trial) else wrong
            except Exception as error:
                self._drop(kernel, configuration, error, named)
        return self._faults[key] is None

    def _fastest(
        self, rivals: list[Kernel[KernelCall]], trial: KernelCall, configuration: Hashable, timing_key: Hashable
    ) -> tuple[Kernel[KernelCall] | None, dict[str, str]]:
        """Returns the fastest rival, from the disk cache or by timing, and a reason for each of the others.

        The winner is None if a check failed, and the caller must then find the rivals again.
        """
        gpu, names = cuda.of(self.device(trial)), [kernel.name for kernel in rivals]
        software = str(torch.__version__), build.identity(), gpu and gpu.name
        cached = disk_cache.CachedFile("choice-{}.txt", (self.name, timing_key, names, software))
        winner = {kernel.name.encode(): kernel for kernel in rivals}.get(cached.read() or b"")
        if not all(self._passes(kernel, trial, configuration) for kernel in ([winner] if winner else rivals)):
            return None, {}
        if winner is None:
            try:
                seconds = _time(rivals, trial, gpu)
            except _FailedWhileTimed as failure:
                self._drop(failure.kernel, configuration, failure.error)
                return None, {}
            winner = next(kernel for kernel in rivals if seconds[kernel] <= _TIE * min(seconds.values()))
            with contextlib.suppress(OSError):  # The next process then times them again.
                cached.write(winner.name.encode())
        return winner, {name: "it was slower on this machine" for name in names if name != winner.name}


@dataclasses.dataclass
class _FailedWhileTimed(Exception):
    kernel: Kernel[Any]
    error: Exception


def _host_seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _time(rivals: Sequence[Kernel[Any]], trial: Any, gpu: cuda.Gpu | None) -> dict[Kernel[Any], float]:
    """Returns each kernel's best time. They take turns, so that a noisy spell hits them all."""
    best, deadline = dict.fromkeys(rivals, math.inf), time.perf_counter() + _SECONDS
    for finished in range(1, _MOST_ROUNDS + 1):
        for kernel in rivals:
            run = functools.partial(kernel.run, trial)
            try:
                best[kernel] = min(best[kernel], gpu.seconds(run) if gpu else _host_seconds(run))
            except Exception as error:
                raise _FailedWhileTimed(kernel, error) from error
        if finished >= _LEAST_ROUNDS:
            rivals = [kernel for kernel in rivals if best[kernel] < (1 + _NOISE / finished) * min(best.values())]
            if len(rivals) < 2 or time.perf_counter() > deadline:
                break
    return best


def settled() -> dict[str, str]:
    """Returns the choices made so far, which `adopt` can take on a CPU of the same kind."""
    choices = ((family, key, choice) for family in _families for key, choice in list(family._choices.items()))
    own = {repr((family.name, key)): choice.kernel.name for family, key, choice in choices if not choice.faults}
    # On a GPU the check can't be skipped, as it also sets its kernel up for capture.
    return {} if torch.cuda.is_initialized() else _adopted | own


def adopt(choices: dict[str, str]) -> None:
    """Takes the choices that `settled` gave in another process, so that they aren't checked or timed again."""
    _adopted.update(choices)


def forget() -> None:
    """Drops every choice and check. Tests call it when they change what the machine seems to offer."""
    _adopted.clear()
    for family in _families:
        family._choices.clear()
        family._faults.clear()
