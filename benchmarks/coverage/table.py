"""Writes a sweep's results into its page."""

import collections
import re
from pathlib import Path

import torch
import transformers

from benchmarks.coverage.judge import Result

MARKER = "## Results\n"
_SOUND = "packs", "partly", "padded", "WRONG", "CRASHES"
_APART = "reads pads", "no padding"


def _as_text(note: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|])", r"\\\1", note)


def _rows(results: list[Result]) -> list[str]:
    lines = ["| model | input | verdict | linear work | real tokens' share | notes |", "|---|---|---|---|---|---|"]
    for r in results:
        work, needed = ("" if share is None else f"{share:.0%}" for share in (r.work, r.needed))
        lines.append(f"| {r.name} | {r.kind} | {r.verdict} | {work} | {needed} | {_as_text(r.note)} |")
    return lines


def _summary(results: list[Result]) -> str:
    counts = collections.Counter(result.verdict for result in results)
    sound, apart = (sum(counts[verdict] for verdict in verdicts) for verdicts in (_SOUND, _APART))
    packs = counts["packs"]
    return (
        f"transformers {transformers.__version__}, torch {torch.__version__}. Of {sound + apart} models that run "
        f"eagerly, **{packs} pack fully ({packs / (sound + apart):.0%})**. That is **{packs / sound:.0%} of the "
        f"{sound} for which packing is sound**: {counts['reads pads']} read their pad rows, and there is no "
        f"padding to skip in {counts['no padding']}. {counts['partly']} pack partly and "
        f"{counts['padded']} run padded. {counts['WRONG']} are wrong and {counts['CRASHES']} crash."
    )


def _not_built(results: list[Result]) -> list[str]:
    by_error = collections.defaultdict(list)
    for result in (result for result in results if result.verdict not in _SOUND + _APART):
        by_error["too large" if "parameters" in result.note else result.note.partition(":")[0]].append(result.name)
    lines = ["", "## Not built", "", "These didn't build small, or didn't run eagerly on the sweep's inputs.", ""]
    return lines + [f"- {error}: {', '.join(names)}" for error, names in sorted(by_error.items())] if by_error else []


def write(page: Path, results: list[Result]) -> None:
    """The page's method, above the results, stays."""
    lines = [_summary(results), "", *_rows([result for result in results if result.verdict in _SOUND])]
    lines += ["", "## Models that read their pad rows, or have none", ""]
    lines += [*_rows([result for result in results if result.verdict in _APART]), *_not_built(results), ""]
    page.write_text(f"{page.read_text().partition(MARKER)[0]}{MARKER}\n" + "\n".join(lines))
