"""The host time of select, dispatch and plan, and how it grows: python -m benchmarks.planning"""

import statistics
from collections.abc import Callable
from unittest import mock

import torch
from transformers import AutoConfig, AutoModel

import ragged_compile
from benchmarks.timing import interleave, ratio
from ragged_compile.runtime.runner import Runner

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def planner(rows: int, columns: int, device: torch.device) -> Callable[[], None]:
    """A function that does a BERT call's planning and nothing else: the mask's ops, select, dispatch, plan."""
    config = AutoConfig.for_model("bert", **SIZES, max_position_embeddings=columns)
    model = ragged_compile.compile(AutoModel.from_config(config).to(device).eval(), compiler="eager", strict=True)
    lengths = (torch.rand(rows, 1, generator=torch.Generator().manual_seed(0)) * 0.6 * columns).ceil()
    mask = (torch.arange(columns) < lengths).long().to(device)
    with (
        mock.patch.object(Runner, "__call__", autospec=True, side_effect=Runner.__call__) as spy,
        torch.no_grad(),
    ):
        model(input_ids=mask, attention_mask=mask.clone())
    runner, arguments, _ = spy.call_args.args

    def plan() -> None:
        _, selection = runner.bound.select(arguments)
        if runner.graphs:
            runner.graphs.round_up(selection)
        selection.rows(0)
        facts, settings, _ = selection.plan_inputs(0)
        torch.ops.ragged.plan.default(facts, settings, device)

    return plan


def main() -> None:
    cpu = torch.device("cpu")
    sizes = {
        "32 x 256": (32, 256),
        "320 x 256": (320, 256),
        "32 x 2560": (32, 2560),
        "320 x 2560": (320, 2560),
    }
    planners = {name: planner(*size, cpu) for name, size in sizes.items()}
    times = interleave({name: lambda plan=plan: [plan() for _ in range(20)] for name, plan in planners.items()}, 21)
    for name, (rows, columns) in sizes.items():
        each = statistics.median(times[name]) / 20
        growth = ratio(times, name, "32 x 256")
        print(f"{name:12}{each * 1e6:8.0f} us{each * 1e9 / rows / columns:7.1f} ns per token{growth:7.1f}x")


if __name__ == "__main__":
    main()
