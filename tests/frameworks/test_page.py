import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Qwix's own use of Flax
def test_the_python_of_the_page_runs():
    for library in "flax.nnx", "qwix", "equinox", "keras_hub":
        pytest.importorskip(library, exc_type=ImportError)
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    names = {"__name__": __name__}
    for block in blocks:
        exec(compile(block, PAGE.name, "exec", dont_inherit=True), names)
    assert names["plan"].report.flops
