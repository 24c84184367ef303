import re
import sys
import traceback

from ragged_compile.kernels.cpu.stages import NativeStages
from tests.support.checks import compiled_copy, run_both
from tests.support.manual import ROOT
from tests.support.models import Encoder, batches


def test_a_warm_call_takes_the_path_that_the_page_shows(monkeypatch):
    stacks, run = [], NativeStages.run

    def spy(*given):
        stacks.append([run.__code__, *(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))][::-1])
        return run(*given)

    monkeypatch.setattr(NativeStages, "run", spy)
    eager = Encoder()
    run_both(eager, compiled_copy(eager, compiler="auto"), batches()[:1] * 2)
    ours = [code for code in stacks[0] if code.co_filename.startswith(str(ROOT / "ragged_compile"))]
    page = (ROOT / "docs/architecture.md").read_text().partition("## One warm call")[2].partition("###")[0]
    shown = re.findall(r"^\| `(\S+)` \| `(\S+)`", page, re.MULTILINE)
    assert [(code.co_qualname, code.co_filename.rpartition("ragged_compile/")[2]) for code in ours] == shown
