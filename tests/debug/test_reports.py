"""`explain`'s report: its text, diffs, JSON and page."""

import html.parser
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ragged_compile
from ragged_compile import Report, explain
from tests.support.models import Encoder, batch_of, causal, keep_of

BATCH = batch_of(keep_of([13, 2, 6]))
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


def unmasked_mean(x, keep):
    return x.mean(1)


@pytest.fixture(scope="module")
def report():
    with torch.no_grad():
        return explain(Encoder(mask=causal, layers=5), **BATCH)


def test_it_tells_masks_kernels_pieces_buckets_and_savings(report):
    text = str(report)
    assert "5 of 5 attentions packed, in 1 graph. 21 of 39 tokens computed: 46% saved." in text
    assert "packed: attention (key padding + causal) x5" in text and re.search(r"at: .*models\.py:\d+", text)
    assert "pieces: 6, from 3 compiled" in text and "bucket 32" in text and "kernel:" in text


def test_flops_agree_with_torchs_counter(report):
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        Encoder(mask=causal, layers=5)(**BATCH)
    (graph,) = json.loads(report.to_json())["graphs"]
    assert graph["padded_flops"] == counter.get_total_flops()
    pairs = sum(length * (length + 1) // 2 for length in (13, 2, 6))
    assert graph["packed_flops"] == 5 * 2 * (21 * 4 * 32 * 32 + pairs * 2 * 32)


def test_it_shows_the_line_at_fault_and_graph_breaks():
    text = str(explain(Encoder(head=unmasked_mean), **BATCH))
    assert "[all-rows-needed] aten.mean reads every row" in text and "return x.mean(1)" in text
    reads_in_a_break = Encoder(between=torch.compiler.disable(lambda x, keep: torch.tensor(x.tolist())))
    text = str(explain(reads_in_a_break, **BATCH))
    assert re.search(r"break: .*disable.* at .*models\.py:\d+", text) and "given to untraced code" in text


def test_it_leaves_the_model_as_it_was():
    class Counting(Encoder):
        def forward(self, **batch):
            self.calls += 1
            self.longest = 13
            return super().forward(**batch)

    model = Counting()
    model.calls, model.longest = torch.nn.Buffer(torch.zeros(())), 0
    explain(model, **BATCH), ragged_compile.verify(model, **BATCH)
    assert model.calls == model.longest == 0 and "forward" not in vars(model)


def test_a_method_that_goes_round_forward_is_traced_itself():
    class Model(Encoder):
        def embed(self, **batch):
            return Encoder.forward(self, **batch)[:, 0].numpy()

    assert "2 of 2 attentions packed" in str(explain(Model().embed, **BATCH))
    assert ragged_compile.verify(Model().embed, **BATCH).tensors == 1


def test_diff_has_shapes_and_folds_layers(report):
    changes = report.diff()
    assert changes.startswith("--- graph 1, after lower\n+++ graph 1, after split\n@@")
    assert re.search(r"^-    linear: f32\[B, S, 96\] = linear\(layer_norm, qkv.weight", changes, re.M)
    assert re.search(r"^\+    linear: f32\[1, T, 96\] = linear\(layer_norm, qkv.weight", changes, re.M)
    assert "layers.1 to 4 (4 equal layers):" in changes
    deeper = explain(Encoder(mask=causal, layers=8), **batch_of(keep_of([4, 9])))
    assert len(deeper.diff().splitlines()) == len(changes.splitlines())


def test_diff_between_any_two_passes(report):
    assert "ragged.run" in report.diff("read-masks", "pack") and "ragged.run" not in report.diff("lower", "simplify")
    assert report.diff("pack", "pack") == ""
    with pytest.raises(ValueError, match="no pass named 'packing'; the passes are lower, simplify"):
        report.diff(after="packing")


def test_colour_only_on_a_terminal(report, monkeypatch):
    assert "\x1b" not in report.diff()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm"), monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m+" in report.diff()
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in report.diff()


def test_a_saved_report_is_whole_and_comparable(report, tmp_path):
    report.to_json(tmp_path / "old.json")
    loaded = Report.load(tmp_path / "old.json")
    assert [str(loaded), loaded.diff(), loaded.to_html()] == [str(report), report.diff(), report.to_html()]
    assert explain(Encoder(mask=causal, layers=5), **BATCH).compare(tmp_path / "old.json") == ""
    changes = loaded.compare(explain(Encoder(mask=causal, layers=5, head=unmasked_mean), **BATCH))
    assert "\n-packed: attention" in changes and "\n+padded: attention" in changes


def test_a_comparison_keeps_each_reason_whole_and_drops_folders_and_lines(report):
    changes = report.compare(explain(Encoder(layers=1, head=lambda x, keep: torch.cat([x, x], 1).mean(1)), **BATCH))
    assert "aten.cat reads every row, padding too" in changes and "test_reports.py" in changes
    assert "test_reports.py:" not in changes and "/test_reports" not in changes


def test_the_models_own_hooks_run():
    model = Encoder(layers=1)
    model.register_forward_pre_hook(lambda module, args: (args[0], args[0] != 0))
    assert "1 of 1 attentions packed" in str(explain(model, BATCH["input_ids"]))


def test_a_report_of_format_1_still_opens():
    stored = Path(__file__).parents[1] / "data" / "report-v1.json"
    report = Report.load(stored)
    assert "1 of 1 attentions packed" in str(report) and "ragged.run" in report.diff() and "<svg" in report.to_html()
    assert json.loads(report.to_json()) == json.loads(stored.read_text())


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:200], "isn't valid JSON"),
        (lambda text: "[1]", "isn't a ragged_compile report"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2, newer .* upgrade"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "its format version is '1'"),
        (lambda text: text.replace('"runs": 1', '"runs": "x"'), r"report.graphs\[0\].runs has the wrong type"),
        (lambda text: text.replace('"stages"', '"steps"'), "has no 'stages'"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(report, tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(report.to_json()))
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        Report.load(tmp_path / "bad.json")


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, dict(attrs)))


def hostile_head(x, keep):
    return x.tanh()  # </td></table><script>alert("source")</script>


@pytest.fixture(scope="module")
def hostile():
    with torch.no_grad():
        return explain(type(HOSTILE, (Encoder,), {})(head=hostile_head), **BATCH)


def test_the_page_is_self_contained_and_escapes_users_text(hostile):
    page = hostile.to_html()
    tags = Tags(page).found
    assert not {"script", "img", "link"} & {tag for tag, _ in tags} and "\x1b" not in page and "url(" not in page
    assert "&lt;img src=x" in page and "&lt;script&gt;alert(&#34;source" in page
    links = {attrs["href"] for tag, attrs in tags if tag == "a"}
    assert links and links <= {f"#{attrs.get('id')}" for _, attrs in tags}
    ((tag, frame),) = Tags(hostile._repr_html_()).found
    assert tag == "iframe" and "sandbox" in frame and "&lt;img src=x" in frame["srcdoc"]


PROBE = """<iframe style="width:1100px;height:700px" src="report.html"></iframe><script>
onload = () => {
  const frame = frames[0], all = (selector) => [...frame.document.querySelectorAll(selector)];
  const root = frame.document.documentElement, overflows = root.scrollWidth > root.clientWidth;
  all("details[open] td.added a").find((link) => link.textContent.includes("ragged.run")).click();
  setTimeout(() => document.body.textContent = JSON.stringify({
    overflows, scrolled: frame.scrollY > 0, source: all(":target code")[0].textContent,
    drawn: all("svg path").map((path) => path.getBBox().width),
    regions: all(".regions span").map((region) => region.className), title: all("h1")[0].textContent,
  }), 500);
}</script>"""


def test_the_page_in_chromium(hostile, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium isn't installed")
    hostile.to_html(tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files virtual-time-budget=5000 dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.stdout, re.S)[1]))
    assert "self.attend(q, k, v, mask)" in seen["source"] and seen["scrolled"] and not seen["overflows"]
    assert seen["drawn"] == [13, 6] and seen["title"].startswith("<img src=x")
    assert seen["regions"].count("attention") == 2 and {"packed", "padded", "eager"} <= set(seen["regions"])
