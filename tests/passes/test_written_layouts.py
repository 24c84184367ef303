"""A tensor that is written to keeps its order in memory, which views, raw kernels and random ops can see."""

import pytest
import torch

import ragged_compile
from tests.support.checks import assert_same, compiled_copy
from tests.support.marks import slow_except
from tests.support.models import WIDTH, Encoder, batches


def by_slice(source):
    target = source.new_zeros(source.shape)
    target[:, : source.shape[1]] = source
    return target


WRITES = {
    "a whole slice": by_slice,
    "a copy": lambda source: source.new_zeros(source.shape).copy_(source),
    "through a transpose": lambda source: (target := source.new_zeros(source.shape), target.mT.copy_(source.mT))[0],
    "into a transposed tensor": lambda source: (source * 2).masked_fill_(source > 0, 1),
}
READS = {
    "noise": lambda x: x + torch.randn_like(x),
    "a complex view": lambda x: torch.view_as_complex(x if x.is_contiguous() else x.contiguous()).abs(),
}


@pytest.mark.parametrize("read", slow_except(READS, "noise"))
@pytest.mark.parametrize("write", WRITES)
def test_a_write_keeps_the_targets_layout(write, read):
    def head(x, keep):
        return READS[read](WRITES[write]((x * keep[..., None]).sum(1).view(-1, 2, WIDTH // 2).mT))

    model, results = compiled_copy(eager := Encoder(head=head, layers=1), strict=True), []
    for each in model, eager:
        torch.manual_seed(1)
        results.append(each(**batches()[2]))
    assert_same(*results)
    assert ragged_compile.stats(model).packed_calls == 1
