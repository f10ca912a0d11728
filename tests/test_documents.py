"""The notebooks, and the Python in the README and the docs, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
DOWNLOADING = {"lora", "transfer_learning"}
# Run after a notebook's last cell, to hold it to what its text says.
CHECKS = {
    "compiler": "assert before.report.obstacles and not after.report.obstacles",
    "transfer_learning": """
assert jax.tree.all(same) and accuracy(resumed.params, *held_out) > 0.8
assert resumed.plan.cache.startswith("Cached")
""",
    "lora": """
import peft, torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(hub.DISTILGPT2)
theirs = peft.PeftModel.from_pretrained(model, "adapter")(torch.tensor(batch[0][:1]).long()).logits
ours = logits(trainer.params, batch[0][:1])
np.testing.assert_allclose(theirs.detach(), ours, atol=1e-2)
assert np.abs(ours - logits(params, batch[0][:1])).max() > 1
assert trainer.plan.report.temp_bytes <= 48 * 2**20
""",
}
BLOCK = re.compile(r"^```(?:python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# frameworks/test_page.py and test_torchax.py run these, with the packages that they need.
RUN_ELSEWHERE = {"frameworks.md", "pytorch.md"}
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name not in RUN_ELSEWHERE and BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    """What a document writes lands in a temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would be outputs of a cell.


def outputs_by_kind(notebook):
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [{(out.output_type, out.get("name")) for out in cell.outputs} for cell in cells]


def notebook_case(path):
    return pytest.param(path, id=path.name, marks=[pytest.mark.heavy] * (path.stem in DOWNLOADING))


@pytest.mark.parametrize("path", list(map(notebook_case, NOTEBOOKS)))
def test_a_notebook_runs_and_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    stored = outputs_by_kind(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS.get(path.stem, "")))
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert any(stored)
    # What goes to stderr, such as a notice of an unused GPU, depends on the machine.
    assert [kinds - {("stream", "stderr")} for kinds in outputs_by_kind(notebook)[:-1]] == stored


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_stored_notebook_names_no_folder_of_the_machine_that_ran_it(path):
    text = path.read_text(encoding="utf-8")
    assert not re.search(r"[\s\"'(]/(tmp|home|root|Users|work)/|site-packages", text)


def python_of(text):
    """A page's blocks in order, each on its own lines, so that a traceback gives the page's."""
    source = ""
    for block in BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source


def test_blocks_keep_their_order_and_lines():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n```python\nb = a\n```\n"
    assert python_of(page) == "\n\na = 1\n\n\n\n\n\nb = a\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page):
    script = Path(f"{page.stem}_page.py")
    script.write_text(python_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
