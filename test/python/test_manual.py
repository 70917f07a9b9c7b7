"""The manual's examples run, and its generated reference is current."""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from mlir import ir

import rabbet
from rabbet._cli import main, opt
from rabbet._driver.tuning import records
from rabbet._from_onnx.table import CONVERTERS
from rabbet_lowering import phases

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
COMMANDS = {"rabbet": main.main, "rabbet-opt": opt.main}
MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
model (float[batch, seq, 2] x) => (float[batch, seq, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    product = MatMul(x, w)
    y = Softmax(product)
}"""


PAGES = {f"{path.parent.name}/{path.name}": path for path in sorted(DOCS.glob("*.md"))}
PAGES["README.md"] = ROOT / "README.md"


def blocks(page, languages):
    """Each block's language, the words after that, and its text."""
    return re.findall(
        rf"^```({languages})\b ?(.*?)\n(.*?)^```", PAGES[page].read_text(), re.M | re.S
    )


# PyTorch's page runs among its own tests, where a fallback fails.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python|sh") and page != "docs/pytorch.md"]
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, request):
    """`python` and `sh` run in order, beside model.onnx, in.npz, and C that names its file."""
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(CONVERTERS.clear)  # which leaves the built-in ones
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.savez("in.npz", x=np.ones((1, 3, 2), np.float32))
    names = {"__name__": "__main__"}
    for language, file, code in blocks(page, "python|sh|c"):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif file:
            Path(file).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            run = COMMANDS.get(program, lambda words, name=program: subprocess.call([name, *words]))
            assert run(arguments) == 0, arguments


def test_quoted_source_is_real():
    folders = [ROOT / "python", ROOT / "lowering"]
    sources = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    quotes = [code for page in PAGES for _, _, code in blocks(page, "py")]
    assert quotes and [code for code in quotes if code not in sources] == []


def test_commands_that_install_download_or_measure_name_what_exists():
    """Those are marked `console`, as they cannot run here."""
    lines = [x for page in PAGES for *_, code in blocks(page, "console") for x in code.splitlines()]
    makefile = (ROOT / "Makefile").read_text()
    scripts = [name for x in lines for name in re.findall(r"(?:bench|examples|test)/\S+\.py", x)]
    assert scripts and [name for name in scripts if not (ROOT / name).exists()] == []
    for target in (target for line in lines for target in re.findall(r"^\$ make (\S+)", line)):
        assert f"\n{target}:" in makefile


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


def test_the_tuning_file_is_one_that_rabbet_reads(tmp_path):
    ((*_, text),) = blocks("docs/tuning.md", "json")
    (tmp_path / "tuning.json").write_text(text)
    (record,) = records.read(tmp_path / "tuning.json", to_write=False)
    assert list(record.schedules) == ["conv_add_max_35"]


def test_the_quoted_gpu_schedules_parse():
    ((*_, text),) = blocks("docs/gpu.md", "mlir")
    with rabbet.Graph().module.context:
        assert len(ir.DictAttr(ir.Attribute.parse(f"{{{text}}}"))) == 2


def test_links_between_pages_lead_somewhere():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, (page.name, name, anchor)


def test_the_pass_reference_is_current():
    generator = runpy.run_path(str(DOCS / "generate_passes.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/generate_passes.py"
