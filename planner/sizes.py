"""Reads a memory budget."""

import math
import numbers
import re
from decimal import Decimal
from typing import Any

from planner.errors import PlanError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_budget(budget: Any) -> int | None:
    """Bytes, from a number or from text such as "512MiB" (powers of 1,024) or "2 GB" (of 1,000)."""
    if budget is None:
        return None
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Decimal(number) * (1024 if binary else 1000) ** power)
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if is_number and 0 <= budget < math.inf:
        return int(budget)
    raise PlanError(
        f"memory_budget={budget!r} is not a size. Give a number of bytes, or text like '512MiB'."
    )
