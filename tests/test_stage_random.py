"""Shuffled epochs of random programs, with a cache against without, in float64.

RANDOM_PROGRAMS sets how many, and RANDOM_SEED which.
"""

import dataclasses
import os
from unittest import mock

import hypothesis
import jax
import numpy as np
import optax
import pytest

import planner
from tests.helpers import ForcingTarget, assert_close
from tests.programs import Program, programs

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "6"))
SEED = int(os.environ.get("RANDOM_SEED", "0"))
PROBE = Program((4, 5, 4), "embedding", ("attention", "norm"), "classifier", "stack tops", True, 0)
STACK = Program((5, 4, 4), "features", ("stacked_scan",), "language_model", "stack tops", False, 0)


def sized(program, count):
    return dataclasses.replace(program, shape=(count, *program.shape[1:]))


def training_set(program):
    """The loss of a batch of any size, and its data.

    What a program's data holds for each example is told by its shapes at two large batch sizes.
    Anything else that it asks for is made as a constant of the trace.
    """
    count = 2 * program.shape[0] + program.seed % 3
    params, data = sized(program, count).inputs()
    sample, larger = (sized(program, size).inputs()[1] for size in (17, 19))
    arrays = {
        name: array
        for name, array in data.items()
        if name in sample and (sample[name].shape[:1], larger[name].shape[:1]) == ((17,), (19,))
    }
    masks = {name.partition("x")[2]: x for name, x in data.items() if f"real_{count}x" in name}

    def loss(params, arrays, masks, key):
        size = len(jax.tree.leaves(arrays)[0])
        named = {f"real_{size}x{tokens}": mask for tokens, mask in masks.items()}
        return sized(program, size).loss(params, {**arrays, **named, "key": key})

    return loss, params, (arrays, masks)


def check_epochs(program):
    """Returns whether anything was cached."""
    loss, params, data = training_set(program)
    options = {"trainable": program.trainable(params), "has_aux": program.has_aux}
    results = []
    for cache in (False, True):
        optimizer = optax.chain(optax.clip(1.0), optax.add_decayed_weights(0.1), optax.sgd(0.01))
        trainer = planner.Trainer(loss, params, optimizer, key=jax.random.key(0), **options)
        try:
            history = trainer.fit(data, batch_size=program.shape[0], epochs=2, cache=cache)
        except (planner.PlanError, TypeError, ValueError):
            # Some programs' weights fit one batch size only, and some have no gradient source.
            hypothesis.assume(cache)
            raise
        results.append(jax.tree.leaves((history, trainer.params)))
    tolerance = 1e-5 if "library_attention" in program.layers else 1e-10
    for want, got in zip(*results, strict=True):
        assert_close(got, want, tolerance, scale=1.0)
    return trainer.plan.cache.startswith("Cached")


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.usefixtures("float64", "quick_compiles")
def test_shuffled_epochs_train_alike_with_a_cache():
    cached = []

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=COUNT,
        phases=["explicit", "generate"],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs, hypothesis.strategies.sampled_from(["stack tops", "top", "one"]))
    @hypothesis.example(PROBE, "stack tops")
    @hypothesis.example(STACK, "stack tops")
    def run(program, freeze):
        target = ForcingTarget(seed=program.seed)
        with mock.patch("planner.staging.halves.target_for", lambda _: target):
            cached.append(check_epochs(dataclasses.replace(program, freeze=freeze)))
        if len(cached) % 20 == 0:
            jax.clear_caches()  # A long run would run out of memory maps for compiled code.

    run()
    print(f"Of {len(cached)} programs, {sum(cached)} had a cache.")
    assert np.mean(cached) >= 0.25
