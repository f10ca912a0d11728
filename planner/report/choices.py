"""The usual choices of what to train, found from a model's names and shapes."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ir.graph import Value
from planner.pipeline import Program
from planner.report.numbering import find_blocks


@dataclass(frozen=True)
class LoraChoice:
    """Stands for training the adapters that `add_lora` would add with these arguments."""

    targets: Any
    _: KW_ONLY
    rank: int = 8
    layout: str | None = None


def usual_choices(program: Program) -> dict[str, Any]:
    """Parts of what `program` trains: its head, its last blocks, its biases, and LoRA."""
    paths = program.model.paths
    first_reads = dict.fromkeys(value for op in program.model.graph.ops for value in op.inputs)
    trained = {paths[value]: value for value in first_reads if value in program.trained}
    stacked, length = _largest_stack(program)
    blocks = _numbered_blocks(trained)
    inside = [path for block in blocks for path in block]
    tails: list[dict[str, Any]]
    if sum(value.size for value in stacked) > sum(trained[path].size for path in inside):
        inside = [paths[value] for value in stacked]
        tails = [dict.fromkeys(inside, np.s_[length - k :]) for k in range(length)]
    else:
        stacked, length = [], len(blocks)
        tails = [{p: True for block in blocks[length - k :] for p in block} for k in range(length)]

    order = list(trained)
    head = dict.fromkeys(order[max(map(order.index, inside)) + 1 :] if inside else (), True)
    choices: dict[str, Any] = {"head": head}
    for count in sorted({1, length // 8, length // 4, length // 2} & {*range(1, length)}):
        choices[f"last {count} blocks" if count > 1 else "last block"] = tails[count] | head
    ranks = {path: len(value.shape) - (value in stacked) for path, value in trained.items()}
    if biases := [path for path in trained if {"bias", "b"} & {*path.replace(".", "/").split("/")}]:
        choices["biases"] = biases
    else:
        choices["vectors"] = [path for path, rank in ranks.items() if rank == 1]
    matrices = [path for path in inside or trained if ranks[path] == 2]
    if matrices and not any("lora" in path.lower() for path in trained):
        choices["LoRA, rank 8"] = LoraChoice(matrices, layout="sio" if stacked else None)
    return {name: choice for name, choice in choices.items() if choice}


def _largest_stack(program: Program) -> tuple[list[Value], int]:
    """The trained weights that one `scan` takes a slice of in each trip, and its length."""
    stacks: list[tuple[list[Value], int]] = [([], 0)]
    for op in program.model.graph.ops:
        if op.name == "scan" and op.regions and not op.params["reverse"]:
            sliced = op.inputs[op.params["consts"] + op.params["carries"] :]
            stacks.append(([v for v in sliced if v in program.trained], op.params["length"]))
    return max(stacks, key=lambda stack: sum(value.size for value in stack[0]))


def _numbered_blocks(trained: dict[str, Value]) -> list[list[str]]:
    """The paths in each block of the numbered series that holds most weights, as they run."""
    block_of = find_blocks(trained)
    sizes: Counter[str] = Counter()
    for path, block in block_of.items():
        sizes[block.stem] += trained[path].size
    largest = max(sizes, key=sizes.__getitem__, default=None)
    blocks: dict[str, list[str]] = {}
    for path, block in block_of.items():
        if block.stem == largest:
            blocks.setdefault(block.number, []).append(path)
    return list(blocks.values())
