"""Code that a fuzzed model calls, and that `situations.PROCESSES` edits as a user would between two runs."""

import dataclasses
import enum
import functools

import numpy as np
import torch

SCALE, TABLE, ARRAY, TENSOR = 1.5, {"scale": [1.5]}, np.full(16, 1.5, np.float32), torch.full((16,), 1.5)


def plain(x):
    return x * 1.5


def nested(x):
    return plain(x) + 1


def with_default(x, scale=1.5, *, shift=0.0):
    return x * scale + shift


def closing_over(scale):
    return lambda x: x * scale


@functools.cache
def remembered():
    return SCALE


@dataclasses.dataclass
class Settings:
    scale: float = 1.5

    @property
    def twice(self):
        return self.scale * 2


class Mode(enum.Enum):
    USUAL = 1.5


class Base:
    pass


class Derived(Base):
    pass


pool = torch.nn.functional.max_pool1d


class Holder:
    scale, _hidden = 1.5, 1.5

    @staticmethod
    def apply(x):
        return x * Holder._hidden


@torch.compiler.allow_in_graph
def opaque(x):
    return x * SCALE


@torch.compiler.allow_in_graph
@functools.wraps(torch.nn.functional.silu)
def disguised(x):
    return x * SCALE


@torch.compiler.assume_constant_result
def assumed():
    return SCALE


closure, partial = closing_over(1.5), functools.partial(with_default, scale=1.5)
