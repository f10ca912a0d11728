"""Random programs and freeze patterns against `jax.grad`, in float64.

RANDOM_PROGRAMS sets how many, and RANDOM_SEED which. RANDOM_SHRINK=1 makes a failing one smaller.
"""

import os
from collections import Counter

import hypothesis
import jax
import numpy as np
import pytest

import planner
from planner.switches import PASS_NAMES
from planner.target import GPU
from tests.helpers import assert_matches, by_path, fired_passes, forcing, reference, switches
from tests.programs import Program, padded_programs, programs

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "10"))
SEED = int(os.environ.get("RANDOM_SEED", "0"))
PHASES = ["explicit", "generate"] + ["shrink"] * bool(os.environ.get("RANDOM_SHRINK"))

REWRITES = [name for name in PASS_NAMES if name not in ("prune", "simplify", "shard", "stage")]
# The least share of programs that each pass must change, or the comparison says little about it.
LEAST_SHARE = {"simplify": 0.5, "narrow": 0.25, "lower": 0.5, "recompute": 0.5, "tile": 0.5}
# The other passes need a certain layer, so these run whatever the seed, and give each one a turn.
STACK = Program((7, 4, 4), "features", ("stacked_scan",), "classifier", "stack tops", False, 0)
ADAPTERS = Program(
    (5, 4, 6), "embedding", ("soft_prompt", "lora", "lora"), "language_model", "adapters", True, 0
)
PADDED = Program((8, 9, 4), "embedding", ("masked_attention",), "tagged", "all", True, 1)


def settings_for(program, fired):
    """Each way to plan, as its name, its `prune=`, its target and its switches.

    The last has only one of the rewrites that have `fired` by then, so that no other can hide it.
    """
    yield "all passes", None, switches(), switches()
    yield "pruning off", False, switches(), switches()
    yield "least memory", None, forcing(), switches()
    yield "arbitrary choices", None, forcing(program.seed), switches()
    yield "for a GPU", None, forcing(program.seed if program.seed % 2 else None, GPU), switches()
    if candidates := sorted(fired.intersection(REWRITES)):
        name = candidates[program.seed % len(candidates)]
        others = ",".join(other for other in REWRITES if other != name)
        yield f"only {name}", None, forcing(), switches(disable=others)


def check_program(program):
    """Returns the passes that changed it."""
    params, data = program.inputs()
    trainable = program.trainable(params)
    options = {"trainable": trainable, "has_aux": program.has_aux}
    expected = reference(program.loss, params, data, paths=trainable, has_aux=program.has_aux)
    # `jax.nn.dot_product_attention` takes its softmax in float32, whatever it is given.
    tolerance = 1e-5 if "library_attention" in program.layers else 1e-10
    fired, checked = set(), set()
    for name, prune, target, disabled in settings_for(program, fired):
        try:
            with target, disabled, fired_passes() as changes:
                plan = planner.compile(program.loss, params, data, prune=prune, **options)
            fired |= changes
            if plan.program not in checked:
                checked.add(plan.program)
                results = plan(params, data)
                assert_matches(results, expected, tolerance)
                assert_has_the_parts(results[1], params, trainable)
        except Exception as error:
            has_no_source = "There is no gradient source" in str(error)
            if not has_no_source or any(map(np.any, expected.grads.values())):
                error.add_note(f"Planned with: {name}")
                raise
    return fired


def assert_has_the_parts(grads, params, trainable):
    for path, entry in by_path(grads).items():
        if entry is not None and trainable[path] is not True:
            leaf = np.asarray(by_path(params)[path])
            np.testing.assert_array_equal(leaf[entry.index], leaf[trainable[path]], strict=True)


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.usefixtures("float64", "quick_compiles")
def test_random_programs_match_jax():
    fired = []

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=COUNT,
        phases=PHASES,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs | padded_programs)
    @hypothesis.example(STACK)
    @hypothesis.example(ADAPTERS)
    @hypothesis.example(PADDED)
    def run(program):
        fired.append(check_program(program))
        if len(fired) % 20 == 0:
            jax.clear_caches()  # A long run would run out of memory maps for compiled code.

    run()
    counts = Counter(name for names in fired for name in names)
    print(f"Of {len(fired)} programs, each pass changed: {dict(counts)}")
    rare = {name for name, share in LEAST_SHARE.items() if counts[name] < share * len(fired)}
    assert not rare
    assert not set(REWRITES) - set(counts), "add a program that these passes change"
