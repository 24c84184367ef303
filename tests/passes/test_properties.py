"""The table of op properties, against the rule table, the ops' schemas and their results."""

import pytest
import torch
import torch.nn.functional as F

from ragged_compile.ops.caches import write_columns
from ragged_compile.passes.rules import Op, table
from ragged_compile.passes.rules.properties import PROPERTIES
from tests.support.ops import is_a_quantizers

aten = torch.ops.aten
RULES = {getattr(op, "overloadpacket", op): rule for op, rule in table.RULES.items()}
INDEX, PART = torch.tensor([2, 0]), torch.full((3, 2), 7.0)
# Each takes x, of shape [3, 4], and keeps its rows apart.
CALLS = {
    aten.linear: lambda x: F.linear(x, torch.randn(5, 4)),
    aten.reshape: lambda x: x.reshape(3, 2, 2),
    aten.permute: lambda x: x[None].permute(1, 2, 0),
    aten.expand: lambda x: x[..., None].expand(3, 4, 2),
    aten.slice: lambda x: x[:, 1:],
    aten.select: lambda x: x[:, 1],
    aten.squeeze: lambda x: x[None].squeeze(0),
    aten.unsqueeze: lambda x: x.unsqueeze(1),
    aten.to: lambda x: x.double(),
    aten.pad: lambda x: F.pad(x, (1, 0), value=7),
    aten.cat: lambda x: torch.cat([x, x], 1),
    aten.stack: lambda x: torch.stack([x, x], 1),
    aten.roll: lambda x: x.roll(1, 1),
    aten.flip: lambda x: x.flip(1),
    aten.slice_scatter: lambda x: x.slice_scatter(PART, 1, 0, 2),
    aten.select_scatter: lambda x: x.select_scatter(PART[:, 0], 1, 0),
    aten.index_copy: lambda x: x.index_copy(1, INDEX, PART),
    aten.index_put: lambda x: aten.index_put(x, [None, INDEX], PART),
    torch.ops.ragged.write_columns: lambda x: write_columns(x[..., None], 1, INDEX.expand(3, 2), PART[..., None]),
    aten.mul: lambda x: x * torch.randn(4),
}


def having(kinds):
    return [op for op, properties in PROPERTIES.items() if properties & kinds]


def each(kinds):
    return pytest.mark.parametrize("op", having(kinds), ids=str)


def test_properties_and_rules_agree():
    products = {op for op, rule in RULES.items() if rule in (table.matmul, table.linear, table.einsum)}
    matmuls = {op for op in having(Op.MATMUL) if not is_a_quantizers(op)}
    assert matmuls == products | {aten.conv1d, torch.ops.ragged.expert_matmul} <= RULES.keys()
    assert set(having(Op.PAIRWISE)) <= products
    assert set(having(Op.LOSS)) == {op for op, rule in RULES.items() if rule is table.loss}
    indexing = table.indexed, table.lookup, table.embedding, table.one_hot, table.loss
    assert set(having(Op.INDEXES)) == {op for op, rule in RULES.items() if rule in indexing}
    assert set(having(Op.VIEW)) <= RULES.keys() and RULES.keys().isdisjoint(having(Op.READS_STRIDES))
    assert set(having(Op.WHOLE_VIEW)) <= set(having(Op.VIEW)) and set(having(Op.RELAYOUT)) <= set(having(Op.COPY))
    assert set(having(Op.VIEW | Op.COPY | Op.JOIN | Op.OVERWRITES)) <= set(having(Op.MOVES))


@each(Op.VIEW | Op.OVERWRITES)
def test_a_view_shares_memory_and_an_overwritten_copy_doesnt(op):
    x = torch.randn(3, 4)
    shares = CALLS[op](x).untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    assert shares == bool(PROPERTIES[op] & Op.VIEW)


@each(Op.KEEPS_ZEROS)
def test_a_zero_row_stays_zero(op):
    result = CALLS.get(op, op)(torch.randn(3, 4).abs() * torch.tensor([[1], [0], [1]]))
    assert not result[1].any() and result[0].any()


@each(Op.MOVES | Op.KEEPS_ORDER)
def test_an_op_that_moves_makes_no_new_value(op):
    x = torch.randn(3, 4)
    result = CALLS.get(op, op)(x).contiguous()
    assert set(result.flatten().tolist()) <= {*x.flatten().tolist(), 7}
    assert torch.equal(result.flatten(), x.flatten()) or not PROPERTIES[op] & (Op.KEEPS_ORDER | Op.RELAYOUT)
    assert torch.isin(x, result).all() or not PROPERTIES[op] & Op.WHOLE_VIEW


@each(Op.DIVIDES)
def test_a_division_of_integers_raises_at_zero(op):
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        op(INDEX, INDEX, **{"rounding_mode": "floor"} if op is aten.div else {})
