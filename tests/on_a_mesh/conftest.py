import pytest


@pytest.fixture(autouse=True)
def always_quick_compiles(quick_compiles):
    """Every model here is tiny."""
