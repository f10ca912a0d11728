"""A plan's picture: what it holds, and how a browser shows it."""

import functools
import itertools
import re
import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from playwright.sync_api import sync_playwright

import planner
from planner.pictures.folding import fold
from tests.models import batch, dense, dense_weights, mlp_loss, mlp_params, mlp_plan

STOP = "backward stops here"
AWKWARD = [
    "<script>window.ran = 1</script>",
    '"><img src=x onerror="window.ran = 1">',
    "a -> b; } digraph {",
    "$x^2$ &amp; 層",
]


def boxes(plan):
    """The text of each outermost box."""
    page = ElementTree.fromstring(plan._repr_html_())
    outermost = (each for each in page.iter("details") if each.get("name", "").endswith("-0"))
    return [" ".join("".join(each[0].itertext()).split()) for each in outermost]


def chain_plan(names, **options):
    g = planner.LayerGraph()
    h = g.input("x")
    for k, name in enumerate(names):
        h = g.layer(name, dense, h, weights=dense_weights(k), frozen=k != 1)
    g.output(g.layer("loss", jnp.sum, h))
    return planner.compile(g, g.params, batch(), **options)


def deep_loss(p, x):
    x = dense(p["stem"], x)
    for block in p["blocks"]:
        x += dense(block["down"], dense(block["gate"], x) * dense(block["up"], x))
    return dense(p["head"], x).sum()


DEEP = {
    "stem": dense_weights(0),
    "blocks": [dict.fromkeys(("gate", "up", "down"), dense_weights(1))] * 30,
    "head": dense_weights(2),
}


@functools.cache
def deep_plan():
    return planner.compile(deep_loss, DEEP, batch(), trainable=["blocks/2?/up", "head"])


def test_boxes_say_their_role_what_is_kept_and_where_the_backward_pass_stops():
    plan = mlp_plan("mid")
    low, mid, top = boxes(plan)
    assert low.endswith("low skipped")
    assert re.search(f"mid trainable . {plan.graph['mid'].kept_bytes} B {STOP}$", mid)
    assert "top frozen" in top and STOP not in top
    assert plan.report.flow.edges == {("mid", "top")}
    assert "float32[5,4]" in {value.type for value in plan.graph["mid"].kept}


def test_without_pruning_the_backward_pass_goes_all_the_way():
    plan = mlp_plan("mid", prune=False)
    assert [STOP in box for box in boxes(plan)] == [True, False, False]
    assert plan.report.flow.edges == {("low", "mid"), ("mid", "top")}


def test_thirty_blocks_fold_into_three_boxes():
    labels = [box.split()[1].replace("\N{EN DASH}", "-") for box in boxes(deep_plan())]
    assert labels == ["stem", "blocks/0-19", "blocks/20", "blocks/21-29", "head"]


def test_a_trunk_without_numbers_folds_by_its_role():
    names = [f"net/{a}{b}" for a in "abcd" for b in "wxyz"]
    labels = [
        box.split(" \N{BLACK RIGHT-POINTING SMALL TRIANGLE}")[0] for box in boxes(chain_plan(names))
    ]
    assert len(labels) == 3 and labels[2].endswith("net/ay \N{HORIZONTAL ELLIPSIS} loss")


def test_adapters_merged_ahead_of_the_model_stay_with_their_blocks():
    params = planner.add_lora(DEEP, "blocks/*/up", rank=1)
    plan = planner.compile(lambda p, x: deep_loss(planner.merge_lora(p), x), params, batch())
    assert [STOP in box for box in boxes(plan)] == [False, True, False, False]


@pytest.mark.parametrize(
    ("names", "most"),
    [
        ([f"{kind}_{k}" for k in range(40) for kind in ("Dense", "LayerNorm")], 1),
        (["cell", *(f"cell#{k}" for k in range(2, 500))], 1),
        ([f"gpt2.h.{k}.{part}" for k in range(9) for part in ("ln_1", "attn", "ln_2")], 1),
        ([name for k in range(20) for name in (f"b/{k}/x", "add#2" + str(k), f"b/{k}/y")], 1),
        (["".join(letters) for letters in itertools.permutations("abcdef")], 12),
    ],
)
def test_folding_keeps_every_layer_once(names, most):
    def opened(places):
        found = fold(places, lambda _: None)
        assert len(found) <= 32
        return [n for box in found for n in (opened(box.places) if box.places[1:] else box.layers)]

    places = [(name,) for name in names]
    assert len(fold(places, lambda _: None)) <= most
    assert sorted(opened(places)) == sorted(names)


def test_a_densely_connected_graph_is_thinned():
    def loss(layers, x):
        outputs = [x]
        for weights in layers:
            outputs.append(dense(weights, sum(outputs[::-1])))
        return outputs[-1].sum()

    plan = planner.compile(loss, [dense_weights(k) for k in range(10)], batch())
    assert "Edges that a longer path implies are left out" in plan._repr_html_()


def test_characters_that_cannot_be_shown_are_spelled_out():
    assert "a\\x00\\u202eb" in boxes(chain_plan(["a\x00\u202eb", "top"]))[0]


def test_the_passes_lead_from_the_unpruned_step_to_the_planned_one():
    def loss(p, x):
        return mlp_loss({**p, "mid": {**p["mid"], "w": p["mid"]["w"] + p["a"] @ p["b"]}}, x)

    params = {**mlp_params(512), "a": jnp.ones((512, 1)), "b": jnp.ones((1, 512))}
    call = loss, params, jax.ShapeDtypeStruct((1 << 14, 512), jnp.float32)
    plan, unpruned = (planner.compile(*call, trainable=["a", "b"], prune=p) for p in (True, False))
    costs = {cost.name: cost for cost in plan.report.passes}
    assert costs["unpruned"].flops == unpruned.report.flops
    assert costs["unpruned"].flops > costs["prune"].flops > costs["reorder"].flops
    assert costs["tile"].peak_bytes < costs["reorder"].peak_bytes
    assert costs["planned"].flops == plan.report.flops


def test_a_loss_without_an_op_has_no_box():
    assert boxes(planner.compile(lambda weight: weight, 1.0)) == []


def test_drawing_compiles_nothing():
    plan = mlp_plan()
    plan._repr_html_()
    assert "compiled" not in vars(plan)


@pytest.mark.parametrize("path", ["missing/plan.html", ".", None])
def test_a_page_that_cannot_be_written(path, tmp_path):
    with pytest.raises(planner.PlanError, match="file"):
        mlp_plan().save_html(path and tmp_path / path)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "These tests need chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=["light", "dark"])
def show(browser, request, tmp_path):
    page = browser.new_page(color_scheme=request.param)
    requests = []
    page.on("request", lambda each: requests.append(each.url))
    file = tmp_path / "plan.html"

    def show(plan, as_in_notebook=False):
        """A notebook has none of the saved page's style, nor its ban on scripts."""
        if as_in_notebook:
            file.write_text(f"<meta charset='utf-8'>{plan._repr_html_()}", encoding="utf-8")
        else:
            plan.save_html(file)
        page.goto(file.as_uri())
        return page

    show.is_dark = request.param == "dark"
    yield show
    page.close()
    assert requests == [file.as_uri()]


def assert_boxes_are_readable(page):
    faces = page.locator("summary[title]:visible")
    rectangles = [face.bounding_box() for face in faces.all()]
    for a, b in itertools.combinations(rectangles, 2):
        sides = (("x", "width"), ("y", "height"))
        assert any(a[s] + a[n] <= b[s] or b[s] + b[n] <= a[s] for s, n in sides)
    cut = "lines => lines.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
    assert faces.locator("span").evaluate_all(cut) == []


@pytest.mark.heavy
def test_a_small_plan_in_a_browser(show):
    plan = mlp_plan("mid")
    page = show(plan)
    assert_boxes_are_readable(page)
    styles = page.locator("summary[title]").evaluate_all(
        "all => all.map(e => getComputedStyle(e)).map(s => [s.borderLeftStyle, s.borderLeftWidth,"
        " s.color])"
    )
    assert len({(border, width) for border, width, _ in styles}) == 3
    ink = "rgb(255, 255, 255)" if show.is_dark else "rgb(0, 0, 0)"
    assert {colour for _, _, colour in styles} == {ink}
    for name, face in zip(plan.graph, page.locator("summary[title]").all(), strict=True):
        assert face.get_attribute("title") == plan.why(name)
        face.click()
        (card,) = page.locator(".planner-why:visible").all_inner_texts()
        assert plan.why(name) in card


@pytest.mark.heavy
def test_a_large_plan_in_a_browser(show):
    page = show(deep_plan())
    assert page.locator(".planner").bounding_box()["height"] < page.viewport_size["height"]
    page.locator("summary[title]:visible", has_text=STOP).click()
    assert_boxes_are_readable(page)
    page.locator("summary[title]:visible", has_text="gate").click()
    assert deep_plan().why("blocks/20/gate") in page.locator(".planner-why:visible").inner_text()


@pytest.mark.heavy
def test_names_stay_text_in_a_browser(show):
    page = show(chain_plan(AWKWARD), as_in_notebook=True)
    page.get_by_text("Every layer").click()
    assert page.locator("tbody td:first-child").all_inner_texts() == [*AWKWARD, "loss"]
    assert page.locator("script, img").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.heavy
def test_a_comparison_in_a_browser(show):
    costs = planner.compare(mlp_loss, mlp_params(), batch(), choices={"top": "top", "all": None})
    bars = show(costs).locator("span[style*='background-color']").all()
    top, everything = (bars[k].bounding_box()["width"] for k in (0, 4))
    assert top / everything == pytest.approx(costs["top"].flops / costs["all"].flops, rel=0.01)
