"""Labelled text that every Python has: its standard library's docstrings, by package."""

import ast
import sysconfig
from collections.abc import Sequence
from pathlib import Path

SHORTEST_WORDS = 8
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def package_docstrings(package: str) -> list[str]:
    """The package's distinct docstrings, read from its source so that none of it runs."""
    found = set()
    folder = Path(sysconfig.get_path("stdlib"), package)
    for file in folder.rglob("*.py"):
        if "test" in file.relative_to(folder).parts:  # Some installations ship the tests.
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, _DOCUMENTED):
                words = (ast.get_docstring(node) or "").split()
                if len(words) >= SHORTEST_WORDS:
                    found.add(" ".join(words))
    if not found:
        raise FileNotFoundError(f"this Python has no source for its {package!r} package")
    return sorted(found)


def load(packages: Sequence[str]) -> tuple[list[str], list[int]]:
    """Texts, and for each the index of its package. No text comes twice, so no split can leak."""
    labels = {
        text: label for label, name in enumerate(packages) for text in package_docstrings(name)
    }
    return list(labels), list(labels.values())
