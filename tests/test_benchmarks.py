"""The benchmark measures what it says, and reports what goes wrong."""

import shutil
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import jax
import numpy as np
import pytest

from benchmarks import overhead, report, rows
from benchmarks.__main__ import main
from benchmarks.agreement import disagreement, errors
from benchmarks.contender import LOSS, WIDE, Job
from benchmarks.gpu_race import race_on_gpu
from benchmarks.jax_contenders import load
from benchmarks.labels import IGNORED
from benchmarks.models import resnet, untrained, vit
from benchmarks.race import Result, Settings, race
from benchmarks.rows import language, vision
from examples import docstrings, finetune_minilm
from examples.partitioned import partition

REFERENCE = {LOSS: np.float32(2), "kernel": np.ones((2, 3)), "key_bias": np.full(3, 1e-9)}
needs_torch = pytest.mark.skipif(
    not all(map(find_spec, ["torch", "transformers", "peft"])), reason="needs the PyTorch peers"
)


def cells(markdown, *start):
    """The rest of the first line of a table that begins with these cells."""
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines())
    return next(line[len(start) :] for line in lines if line[: len(start)] == list(start))


def timed(**seconds):
    return {name: Result(turns=[time]) for name, time in seconds.items()}


def test_rounding_in_a_gradient_that_should_be_zero_is_no_disagreement():
    assert disagreement(REFERENCE | {"key_bias": np.full(3, -1e-9)}, REFERENCE) is None


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"kernel": np.full((2, 3), 1.01)}, "kernel is off by"),
        ({LOSS: np.float32(3)}, "(loss) is off by"),
        ({"kernel": np.full((2, 3), np.nan)}, "kernel is not finite"),
        ({"kernel": np.ones(3)}, "kernel has shape"),
        ({"frozen": np.ones(3)}, "gradient for frozen"),
    ],
)
def test_a_wrong_result_is_named(change, complaint):
    assert complaint in disagreement(REFERENCE | change, REFERENCE)


def test_float64_settles_a_difference_from_the_reference():
    outputs = REFERENCE | {"kernel": np.full((2, 3), 1.01)}
    assert disagreement(outputs, REFERENCE, lambda: outputs) is None
    assert "kernel is off by" in disagreement(outputs, REFERENCE, lambda: REFERENCE)


def test_partition_follows_the_last_matching_pattern():
    params = {"blocks": [{"bias": index, "mean": -index} for index in range(11)]}
    trainable, frozen, join = partition(params, ["blocks/1", "!*/mean"])
    assert trainable == {"blocks/1/bias": 1}
    assert join(trainable, frozen) == params


def test_the_mean_is_over_the_fastest_peer_and_leaves_out_guards():
    results = {
        "encoder-top": timed(planner=1, jax=2, torch=3, unpruned=100),
        "cnn-bias": timed(planner=1, jax=18, torch=8),
        "guard-mlp": timed(planner=1, jax=100),
    }
    mean = cells(report.ratios(results), "**geometric mean, 2 of 10 rows**")
    assert mean[:2] == ["4.00x", "6.00x"]


def test_a_failed_peer_leaves_no_mean_over_the_fastest():
    results = {
        "encoder-top": timed(planner=1, jax=2) | {"torch": Result(error="no memory")},
        "cnn-bias": timed(planner=1, jax=2, torch=8),
    }
    rendered = report.render(results, matmul_rate=1e9)
    assert cells(rendered, "**geometric mean, 2 of 10 rows**")[:2] == ["-", "2.00x"]
    assert "torch failed on encoder-top: no memory" in rendered


@pytest.mark.parametrize(
    "arguments",
    [
        ["encoder"],
        ["--contenders", "jaxx"],
        ["--batch", "0"],
        ["--torch-python", "no-such-python"],
        ["guard-mlp", "vit-top"],
    ],
)
def test_a_bad_argument_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert repr(arguments[-1]) in capsys.readouterr().err


def test_a_row_runs_from_the_command_line(capsys):
    assert main(["guard-mlp", "--contenders", "planner,unpruned,jax", "--rounds", "1"]) == 0
    printed = capsys.readouterr().out
    for contender in ("planner", "unpruned", "jax"):
        assert float(cells(printed, "guard-mlp", contender)[0]) > 0


def test_a_dead_worker_fails_the_run_but_not_the_others(capsys):
    arguments = ["--contenders", "jax,torch", "--torch-python", shutil.which("false")]
    assert main(["guard-mlp", "--rounds", "1", *arguments]) == 1
    printed = capsys.readouterr().out
    assert "torch failed on guard-mlp: the worker ended with status 1" in printed
    assert float(cells(printed, "guard-mlp", "jax")[0]) > 0


def test_docstrings_are_distinct_and_cover_every_package():
    texts, labels = docstrings.load(finetune_minilm.PACKAGES)
    assert len(set(texts)) == len(texts) > 2 * finetune_minilm.HELD_OUT
    assert set(labels) == set(range(len(finetune_minilm.PACKAGES)))


@pytest.mark.heavy
def test_the_lora_batch_has_its_stated_shares_of_real_and_labelled_tokens():
    _, mask, labels = rows.build("lm-lora").args
    assert float(mask.mean()) == pytest.approx(0.64, abs=0.01)
    assert float((labels != IGNORED).mean()) == pytest.approx(0.27, abs=0.01)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "parts"), [("encoder-stacked", "stack/*"), ("lm-tokens", "embedding")]
)
def test_the_plain_spelling_of_parts_is_the_same_job(name, parts, tmp_path):
    row = rows.build(name, batch=2, length=16)
    loss, gradients = jax.jit(jax.value_and_grad(row.loss))(row.params, *row.args)
    whole, _, _ = partition(gradients, list(row.trainable))
    sliced, _, _ = partition(gradients, [parts])
    expected = whole | {path: value[row.trainable[parts]] for path, value in sliced.items()}

    reference = load(Job(name, "jax", batch=2, length=16, folder=str(tmp_path)))
    assert disagreement(reference.outputs(reference.step()), expected | {LOSS: loss}) is None


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["encoder-top", "lm-lora"])
def test_hand_tuned_gradients_agree(name):
    settings = Settings(["hand-tuned"], batch=8, length=16, rounds=1)
    assert race(name, settings)["hand-tuned"].error is None


@needs_torch
@pytest.mark.heavy
@pytest.mark.parametrize("name", ["encoder-stacked", "lm-merged", "cnn-stage"])
def test_pytorch_gradients_agree(name):
    settings = Settings(["torch"], batch=2, length=16, rounds=1)
    assert race(name, settings)["torch"].error is None


@pytest.mark.heavy
def test_overhead_reports_each_depth_and_call(capsys):
    overhead.main(["--depths", "1"])
    printed = capsys.readouterr().out
    for line in ("1", "plan", "planner.value_and_grad"):
        assert float(cells(printed, line)[0]) > 0


SMALL_LLAMA = partial(untrained.llama, False, depth=1, width=256, vocabulary=64)
SMALL_GPU_ROWS = {
    "llama-plain": partial(language.lora, padded=True, load=SMALL_LLAMA),
    "vit-top": partial(
        vision.large_classifier,
        logits=vit.logits,
        make=partial(untrained.vit_base, depth=2, width=128, side=32),
        trainable=["blocks/1/mlp", "head"],
    ),
    "resnet50-bias": partial(
        vision.large_classifier,
        logits=resnet.logits,
        make=partial(untrained.resnet50, depths=(2, 1), width=8),
        trainable=["*/bias"],
    ),
}


@needs_torch
@pytest.mark.heavy
@pytest.mark.parametrize("name", SMALL_GPU_ROWS)
def test_gpu_rows_are_the_same_job_in_pytorch_and_in_float32(name, tmp_path, monkeypatch):
    from benchmarks.pytorch import contender as pytorch

    small = replace(rows.ROWS[name], make=SMALL_GPU_ROWS[name], batch=4, size=32)
    monkeypatch.setitem(rows.ROWS, name, small)
    job = Job(name, "jax", None, None, str(tmp_path))
    contenders = [load(job), pytorch.load(replace(job, contender="torch"))]
    contenders.append(load(replace(job, contender=WIDE)))
    narrow, peer, wide = (each.outputs(each.step()) for each in contenders)
    assert max(errors(narrow, wide).values()) < 0.15
    assert disagreement(peer, narrow, lambda: wide) is None


def test_a_gpu_race_checks_and_times_each_contender():
    settings = Settings(["planner", "jax"], rounds=1)
    (results,) = race_on_gpu(["guard-mlp"], settings).values()
    assert list(results) == ["planner", "jax"]
    assert all(result.step_seconds > 0 for result in results.values())
