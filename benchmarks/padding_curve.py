"""Plots MiniLM's speed-up against the share of padding: python -m benchmarks.padding_curve"""

import copy
import functools
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import AutoModel

import ragged_compile
from benchmarks import engines, nested, workload
from benchmarks.hand_packed import HandPacked
from benchmarks.timing import interleave, ratio

ROWS, WIDTH, SHARES = 32, 128, (0.0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85)
PLOT = Path(__file__).parents[1] / "docs" / "padding-curve.svg"
STYLES = {
    "ragged_compile": "o-",
    "hand-packed": "s--",
    "nn.TransformerEncoder": "^--",
    "ONNX Runtime": "v:",
    "torch.compile": "d:",
}


def lengths(share: float) -> list[int]:
    """One full row, and the others spread evenly round the mean that gives this share."""
    mean = ((1 - share) * ROWS - 1) * WIDTH / (ROWS - 1)
    reach = min(mean - 1, WIDTH - mean)
    return [WIDTH, *torch.linspace(mean - reach, mean + reach, ROWS - 1).round().int().tolist()]


def draw(curves: dict[str, list[float]]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(6.8, 3.8), layout="constrained")
    for name, curve in curves.items():
        axes.plot(
            [100 * share for share in SHARES],
            curve,
            STYLES[name],
            label=name,
            linewidth=2.4 if name == "ragged_compile" else 1.2,
        )
    axes.set(xlabel="padding, % of the batch", ylabel="speed-up over padded eager", yscale="log")
    axes.set_title(f"MiniLM, {ROWS} x {WIDTH} tokens, {torch.get_num_threads()} CPU cores", fontsize=11)
    axes.set_yticks(ticks := [0.75, 1, 1.5, 2, 3, 5, 8], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


@torch.no_grad()
def main() -> None:
    eager = AutoModel.from_pretrained(workload.MINILM)
    (engine,) = engines.onnx_runtime(eager, "fp32", ()).values()

    def in_onnx_runtime(**batch: torch.Tensor) -> object:
        return engine([{name: batch[name].numpy().astype("int32") for name in engines.INPUTS}])

    others = HandPacked(eager), nested.NestedEncoder(eager), in_onnx_runtime
    every = (
        ragged_compile.compile(copy.deepcopy(eager), strict=True),
        *others,
        torch.compile(copy.deepcopy(eager), dynamic=True),
    )
    models, curves = dict(zip(STYLES, every, strict=True)) | {"eager": eager}, {name: list[float]() for name in STYLES}
    for share in SHARES:
        runs = {name: functools.partial(model, **workload.synthetic(lengths(share))) for name, model in models.items()}
        interleave(runs, rounds=int(share == 0))
        times = interleave(runs, rounds=3, rest=0.1)
        for name, curve in curves.items():
            curve.append(ratio(times, "eager", name))
        print(f"{share:4.0%}", *(f"{name} {curve[-1]:.2f}" for name, curve in curves.items()), sep="   ", flush=True)
    draw(curves)


if __name__ == "__main__":
    main()
