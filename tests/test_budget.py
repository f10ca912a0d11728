"""`memory_budget` gives a plan that fits by XLA's own count, or says what would."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner.sizes import parse_budget
from tests.helpers import checked_plan, normal

pytestmark = pytest.mark.usefixtures("float64", "quick_compiles")


@pytest.mark.parametrize(
    ("budget", "size"),
    [
        *[(None, None), (0, 0), (1000, 1000), (2.5e3, 2500), (np.int64(7), 7)],
        *[("512", 512), ("512B", 512), ("512MiB", 512 << 20), (" 2 gb ", 2 * 10**9)],
        *[("1.5KiB", 1536), (".5k", 500), ("8.2MB", 8_200_000), ("1TiB", 1 << 40)],
    ],
)
def test_sizes(budget, size):
    assert parse_budget(budget) == size


@pytest.mark.parametrize("budget", ["", "MiB", "-1GB", "2 XB", "1,5GB", -1, True, np.nan, [1]])
def test_what_is_no_size_is_refused(budget):
    with pytest.raises(planner.PlanError, match="512MiB"):
        planner.grad(loss, memory_budget=budget)


def loss(p, x):
    return jnp.mean(jnp.sin(jnp.tanh(x @ p["up"]) @ p["down"]))


def inputs():
    return {"up": normal(0, 4, 64), "down": normal(1, 64, 4)}, normal(2, 203, 4)


def xlas_count(plan):
    return plan.compiled.memory_analysis().temp_size_in_bytes


def test_a_tight_budget_is_met_exactly_and_by_xlas_count():
    budget = xlas_count(planner.compile(loss, *inputs())) // 3
    plan = checked_plan(loss, *inputs(), memory_budget=budget)
    assert plan.report.temp_bytes == xlas_count(plan) <= budget


def test_an_ample_budget_adds_no_work():
    plan = planner.compile(loss, *inputs(), memory_budget="1GiB")
    assert plan.report.flops <= planner.compile(loss, *inputs()).report.flops
    assert not plan.report.tile_counts


def test_the_smallest_budget_that_the_error_names_can_be_met_and_no_less():
    with pytest.raises(planner.PlanError, match="smallest budget") as caught:
        planner.compile(loss, *inputs(), memory_budget=1)
    least = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    assert xlas_count(checked_plan(loss, *inputs(), memory_budget=least)) == least
    with pytest.raises(planner.PlanError, match=f"is {least} bytes"):
        planner.compile(loss, *inputs(), memory_budget=least - 1)


def test_an_unpruned_plan_makes_no_attempt_to_fit():
    assert xlas_count(planner.compile(loss, *inputs(), memory_budget=1, prune=False)) > 1


def test_a_head_with_ignored_labels_fits_in_an_eighth_of_its_logits():
    def loss(params, x, labels):
        log_p = jax.nn.log_softmax(jnp.tanh(x @ params["body"]) @ params["words"].T)
        losses = -jnp.take_along_axis(log_p, labels.clip(0)[..., None], -1)[..., 0]
        return jnp.sum(losses * (labels >= 0))

    def shape(*sizes, dtype="float32"):
        return jax.ShapeDtypeStruct(sizes, dtype)

    params = {"body": shape(512, 512), "words": shape(32768, 512)}
    args = shape(1, 1024, 512), shape(1, 1024, dtype="int32")
    budget = 1024 * 32768 * 4 // 8  # an eighth of the logits
    plan = planner.compile(loss, params, *args, trainable="body", memory_budget=budget)
    assert plan.report.temp_bytes <= budget
