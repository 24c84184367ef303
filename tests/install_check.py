"""Installs a wheel, then the git URL, outside the checkout, and runs the README's example and the command.

It needs the network and a commit, so it isn't part of `make test`. It borrows this environment's torch.
"""

import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROOF = """
import importlib.util, sys
assert ragged_compile.__file__.startswith(sys.prefix) and importlib.util.find_spec("passes") is None
assert ragged_compile.stats(model).packed_calls == 1 and not ragged_compile.stats(model).fallbacks
report = ragged_compile.explain(model, **batch)
assert "kernel: cpp" in str(report) and "<style>:root" in report.to_html()  # the data files were packaged
ragged_compile.save(model, "program.ragged")
loaded = ragged_compile.load(AutoModel.from_pretrained(name), "program.ragged")
traced = torch._dynamo.utils.counters["stats"]
before = traced["unique_graphs"]
with torch.no_grad():
    assert torch.equal(loaded(**batch)[0], hidden) and traced["unique_graphs"] == before
"""


def check(requirement, folder):
    venv.create(folder, with_pip=True)
    python = str(folder / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", requirement], check=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).group(1)
    subprocess.run([python, "-c", example + PROOF], cwd=folder, check=True)
    subprocess.run(
        [folder / "bin" / "ragged-compile", "verify", f"{ROOT}/examples/own_model.py:example"], cwd=folder, check=True
    )
    print(f"ok  {requirement}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, ROOT], check=True)
        check(str(next(Path(scratch).glob("*.whl"))), Path(scratch, "wheel"))
        check(f"git+{ROOT.as_uri()}", Path(scratch, "git"))
