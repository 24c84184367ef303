"""The command's flags and help text."""

import argparse
from pathlib import Path

from ragged_compile.cli.texts import MOST_MEBIBYTES
from ragged_compile.core.options import CHOICES
from ragged_compile.frontend.stages import NAMES
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES

_ENDING = """MODEL is a hub name, a folder, or file.py:factory, where factory() returns (model, inputs),
(model, tokenizer), a pipeline or a SentenceTransformer. explain and diff also take a saved report.json.

exit codes: 0 done; 1 verify found a mismatch, or two reports differ; 2 a mistake in the command or its files;
3 nothing was packed; 4 a crash; 130 interrupted"""
_COMMANDS = {
    "explain": "tell what packs, what doesn't and why",
    "diff": "show the graph before and after, or compare two saved reports",
    "verify": "compare with the uncompiled model",
    "bench": "time it against eager, torch.compile and length-sorted batches, and find the break-even",
    "build": "warm it up, and save the program for ragged_compile.load",
}


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _add_shared(command: argparse.ArgumentParser, texts: int | None) -> None:
    """Adds the flags that every subcommand has. `texts` is the default of `--limit`."""
    add = command.add_argument
    add("model", metavar="MODEL")
    add("--texts", type=Path, metavar="FILE", help=f"a text, CSV or JSONL file, up to {MOST_MEBIBYTES} MiB")
    add("--column", help="the column or field of FILE that holds the texts")
    add("--limit", type=_count, default=texts, metavar="N", help=f"use the first N texts ({texts or 'one batch'})")
    add("--batch-size", type=_count, default=32, metavar="N", help="(32)")
    add("--max-length", type=_count, default=256, metavar="N", help="cut texts at N tokens (256)")
    add("--device", default="cpu", help="(cpu)")
    add("--dtype", choices=("float32", "float16", "bfloat16"), default="float32", help="of a loaded model (float32)")
    for option in ("pad_rows", "compiler", "kernel"):
        add(f"--{option.replace('_', '-')}", choices=CHOICES.get(option, ("auto", *KERNEL_NAMES)), help="as in compile")
    add("--trust-remote-code", action="store_true", help="run the code that comes with MODEL")
    add("--json", action="store_true", help="print the result as JSON")


def parser() -> argparse.ArgumentParser:
    style = {"epilog": _ENDING, "formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    top = argparse.ArgumentParser("ragged-compile", description="See what packing does for a model.", **style)  # type: ignore[arg-type]
    choices = top.add_subparsers(dest="command", required=True)
    commands = {name: choices.add_parser(name, help=job, description=job, **style) for name, job in _COMMANDS.items()}  # type: ignore[arg-type]
    for name, command in commands.items():
        _add_shared(command, {"bench": 128, "verify": 64}.get(name))
    commands["explain"].add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    diff = commands["diff"].add_argument
    diff("newer", nargs="?", metavar="NEWER.json", help="compare this saved report with MODEL, an older one")
    diff("--before", choices=NAMES, default=NAMES[0], help="the first graph is the one after this pass")
    diff("--after", choices=NAMES, default=NAMES[-1], help="and the second")
    build = commands["build"].add_argument
    build("-o", "--output", type=Path, default=Path("program.ragged"), metavar="FILE", help="(program.ragged)")
    build("--generate", action="store_true", help="cover a language model's generate, and not one forward")
    build("--freeze", action="store_true", help="as in compile")
    bench = commands["bench"].add_argument
    bench("--rounds", type=_count, metavar="N", help="time all the texts N times (as many as fit in a minute, up to 3)")
    rivals = commands["bench"].add_mutually_exclusive_group().add_argument
    rivals("--torch-compile", action="store_true", default=None, help="time plain torch.compile on a deep model too")
    rivals("--quick", action="store_false", dest="torch_compile", default=None, help="leave out plain torch.compile")
    job = "list the cached graphs, or remove them"
    cache = choices.add_parser("cache", help=job, description=job, allow_abbrev=False).add_argument
    cache("action", nargs="?", choices=("list", "clear"), default="list", help="(list)")
    cache("--folder", help="the folder that was given as cache=, if not the usual one")
    cache("--json", action="store_true", help="print the result as JSON")
    return top
