"""One rank of a two-process run: python -m tests.support.ddp RANK RENDEZVOUS_FILE"""

import copy
import faulthandler
import gc
import sys
import warnings

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ragged_compile
from tests.support.checks import assert_same, compiled_copy
from tests.support.models import Encoder, batch_of, keep_of

LENGTHS = [[[13, 2, 6], [4, 21, 1, 9]], [[8, 8], [17, 17, 17]]]  # rank 1 has no padding at all


def train(rank):
    torch.manual_seed(0)
    eager = Encoder(head=lambda x, keep: (x * keep[..., None]).sum(1))
    model = compiled_copy(eager, strict=True)
    wrapped = [DistributedDataParallel(each, bucket_cap_mb=0.005) for each in (model, eager)]
    for lengths in LENGTHS[rank]:
        batch = batch_of(keep_of(lengths))
        for each in wrapped:
            each.zero_grad()
            each(**batch).square().mean().backward()
        assert_same(*([p.grad for p in each.parameters()] for each in (model, eager)))
    stats = ragged_compile.stats(model)
    assert (stats.plans, stats.packed_calls, stats.graphs) == (2, 0 if rank else 2, 1), stats
    # Given the wrapper itself, torch.compile cuts the graph at each bucket of gradients.
    eager = Encoder(head=eager.head, width=256, layers=3)
    cut, plain = (DistributedDataParallel(each, bucket_cap_mb=1) for each in (copy.deepcopy(eager), eager))
    for each in (cut := torch.compile(cut, backend="ragged", options={"compiler": "eager"})), plain:
        each(**batch).square().mean().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (cut, plain)))
    stats = ragged_compile.stats(cut)
    assert stats.graphs > 1 and not stats.finished and (rank or stats.saved_work > 0.4), stats


def main(rank, file):
    faulthandler.dump_traceback_later(120, exit=True)
    warnings.simplefilter("error", ragged_compile.FallbackWarning)
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    train(rank)
    # The wrappers must go first. One that outlives the group joins gloo's threads while it holds the GIL they need.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
