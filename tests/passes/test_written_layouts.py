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


DRAWS = {
    "into an empty tensor": lambda x: torch.empty_like(x.mT).uniform_().mT,
    "like a tensor of ones": lambda x: torch.rand_like(torch.ones_like(x.mT)).mT,
    "from equal chances": lambda x: torch.bernoulli(torch.full_like(x.mT, 0.5)).mT,
    "like an einsum": lambda x: torch.randn_like(torch.einsum("bqd,bkd->bkq", x, x)).mT[..., :1],
    "like a filled tensor": lambda x: torch.rand_like((x.mT * 1).fill_(2)).mT,
}


def drawn(draw, **options):
    eager = Encoder(between=lambda x, keep: x + draw(torch.zeros_like(x)), head=lambda x, keep: x[:, 0])
    model, batch, results = compiled_copy(eager, **options), batches()[0], []
    for each in model, eager:
        torch.manual_seed(1)
        results.append(each(**batch))
    assert_same(*results)
    return ragged_compile.stats(model)


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_op_draws_in_the_order_of_the_models_own_tensor(name):
    assert drawn(DRAWS[name], strict=True).packed_calls == 1


@pytest.mark.filterwarnings("ignore:.*draws random numbers into a part")
def test_a_draw_into_a_part_of_a_tensor_runs_padded():
    assert drawn(lambda x: (x[..., ::2].normal_(), x)[1]).fallbacks == {"unsupported-graph": 1}


@torch.library.custom_op("layouts::as_it_lies", mutates_args=())
def as_it_lies(x: torch.Tensor) -> torch.Tensor:
    """Reads its operand as dense memory, as a C kernel would."""
    return x.as_strided([x.numel()], [1]).view(x.shape).clone()


as_it_lies.register_fake(lambda x: x.new_empty(x.shape))
SEEN = {
    "through a product": lambda x: as_it_lies(x.mT.contiguous() * 2).mT,
    "through a cast": lambda x: as_it_lies(x.mT.contiguous().double()).mT.float(),
    "after a memory format": lambda x: as_it_lies(
        x.mT.to(torch.double, memory_format=torch.contiguous_format)
    ).mT.float(),
    "by a complex view": lambda x: torch.view_as_complex(x[..., :2].mT.contiguous().mT.contiguous() * 2).abs()[
        ..., None
    ],
    "by a view of its bits": lambda x: x[..., :4].mT.contiguous().double().view(torch.int64).mT[..., :1].sign(),
    "by noise like a chunk": lambda x: torch.randn_like((x.mT.contiguous() * 2).chunk(2, 1)[1]).mT[..., :1],
    "by a coin": lambda x: x * torch.empty_like(x).bernoulli_(0.5) * torch.empty_like(x).bernoulli_(),
}


@pytest.mark.parametrize("name", SEEN)
def test_an_op_that_sees_memory_finds_it_as_the_model_left_it(name):
    table = torch.randn(3, 13, WIDTH)
    assert drawn(lambda x: SEEN[name](x + table)).packed_calls == 1
