"""The manual's examples run, and its generated reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import rabbet
from rabbet._cli import main, opt
from rabbet_lowering import gpu, phases

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = {"rabbet": main.main, "rabbet-opt": opt.main}
MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
model (float[batch, seq, 2] x) => (float[batch, seq, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    product = MatMul(x, w)
    y = Softmax(product)
}"""


@pytest.mark.parametrize(
    "page",
    [
        "getting-started.md",
        "command-line.md",
        "passes.md",
        "architecture.md",
        "gpu.md",
        "state.md",
        "tuning.md",
        "kernels.md",
        "transforms.md",
    ],
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    """Blocks marked `python` or `sh` run in order, in a folder with model.onnx and in.npz."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.savez("in.npz", x=np.ones((1, 3, 2), np.float32))
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert blocks
    names = {"__name__": "__main__"}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert COMMANDS[program](arguments) == 0, arguments


def test_the_architecture_page_quotes_the_real_text_of_every_phase():
    def plain(text):
        return re.sub(r"(%[a-z]*)[\d_]*|\s", r"\1", text)

    page, names = (DOCS / "architecture.md").read_text(), {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1], names)
    excerpts = re.findall(r"^```\w+ (\w+) (\w+)\n(.*?)^```", page, re.M | re.S)
    assert {phase for phase, _, _ in excerpts} == set(phases.ALL_PHASES)
    for phase, arch, excerpt in excerpts:
        rest = plain(rabbet.lower(names["layer"], to=phase, arch=arch))
        for piece in filter(str.strip, excerpt.split("...")):
            _, found, rest = rest.partition(plain(piece))
            assert found, (phase, arch, piece)


def test_the_architecture_page_quotes_a_real_schedule():
    quoted = re.search(r"^```py\n(.*?)^```", (DOCS / "architecture.md").read_text(), re.M | re.S)
    assert quoted[1] in Path(gpu.__file__).with_name("along_axis.py").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, (page.name, name, anchor)


def test_the_pass_reference_is_current():
    generator = runpy.run_path(str(DOCS / "generate_passes.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/generate_passes.py"
