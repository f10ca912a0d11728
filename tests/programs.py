"""A Hypothesis strategy for random programs, each with a freeze pattern."""

import dataclasses
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests import padded_layers  # noqa: F401 (it adds to the tables)
from tests.helpers import by_path, normal
from tests.program_layers import HEADS, LAYERS, STEMS, VOCABULARY


@dataclasses.dataclass
class Scope:
    """One layer's view of the parameters and data. What is not there yet is made."""

    name: str
    seed: int
    params: dict
    data: dict
    aux: dict

    def __post_init__(self):
        self._choices = random.Random(self._seed_for("choices"))

    def _seed_for(self, name):
        return zlib.crc32(f"{self.seed} {self.name} {name}".encode())

    def _made(self, store, name, make):
        if name not in store:
            with jax.ensure_compile_time_eval():
                store[name] = jax.device_put(make(np.random.default_rng(self._seed_for(name))))
        return store[name]

    def child(self, name):
        return dataclasses.replace(self, name=f"{self.name}_{name}")

    def without_reports(self):
        """For use under a transformation, which a reported value must not leak from."""
        return dataclasses.replace(self.child("inner"), aux={})

    def choose(self, *options):
        return self._choices.choice(options)

    def weight(self, name, *shape):
        own = self.params.setdefault(self.name, {})
        return self._made(own, name, lambda rng: normal(rng, *shape))

    def table(self, width):
        """The embedding table, which a stem and a head may share."""
        return self._made(self.params, "table", lambda rng: normal(rng, VOCABULARY, width))

    def floats(self, name, *shape):
        return self._made(self.data, f"{self.name}_{name}", lambda rng: rng.normal(size=shape))

    def integers(self, name, limit, *shape):
        name = f"{self.name}_{name}"
        return self._made(self.data, name, lambda rng: rng.integers(limit, size=shape))

    def real_tokens(self, batch, tokens):
        """A padding mask that all layers of one shape share. A row may be all padding."""

        def make(rng):
            mask = np.arange(tokens) < rng.integers(rng.integers(2), tokens + 1, size=(batch, 1))
            return mask if rng.integers(4) else mask[:, ::-1]

        return self._made(self.data, f"real_{batch}x{tokens}", make)

    def key(self):
        key = self._made(self.data, "key", lambda _: jax.random.key(self.seed))
        return jax.random.fold_in(key, self._seed_for("key") % 1000)

    def report(self, name, value):
        self.aux[f"{self.name}_{name}"] = value


@dataclasses.dataclass(frozen=True)
class Program:
    """Its `repr` is enough to make it again."""

    shape: tuple  # batch, tokens, width
    stem: str
    layers: tuple
    head: str
    freeze: str
    has_aux: bool
    seed: int

    def loss(self, params, data):
        aux = {}

        def scope(name):
            return Scope(name, self.seed, params, data, aux)

        h = STEMS[self.stem](scope("stem"), self.shape)
        for position, name in enumerate(self.layers):
            h = LAYERS[name](scope(f"layer{position}"), h)
        loss = HEADS[self.head](scope("top"), h)
        return (loss, aux) if self.has_aux else loss

    def inputs(self):
        """`(params, data)`, found by tracing the loss once."""
        params, data = {}, {}
        jax.eval_shape(lambda: self.loss(params, data))
        return params, data

    def trainable(self, params):
        """Paths, each with `True` or a part."""
        leaves = by_path(params)
        in_order = sorted(leaves, key=lambda path: not path.startswith(("stem", "table")))
        rng = random.Random(self.seed)
        chosen = FREEZES[self.freeze](rng, in_order)
        if self.freeze == "stack tops":
            stacks = [f"layer{k}/" for k, name in enumerate(self.layers) if name == "stacked_scan"]
            tops = {path: np.s_[2:] for path in leaves if path.startswith(tuple(stacks))}
            return {**dict.fromkeys(chosen, True), **tops}
        if self.freeze != "parts":
            return dict.fromkeys(chosen, True)
        return {path: _part(rng, jnp.shape(leaves[path])) for path in chosen}


def _part(rng, shape):
    if not shape or shape[0] < 2:
        return True
    rows = np.array(rng.sample(range(shape[0]), 2))
    start = rng.randrange(1, shape[0])
    return rng.choice(
        [np.s_[start:], np.s_[start:], np.s_[:start], np.s_[..., ::2], np.s_[-1], rows, True]
    )


def _some(rng, paths):
    return rng.sample(paths, rng.randint(1, len(paths)))


FREEZES = {
    "some": _some,
    "parts": _some,
    "stack tops": lambda _, paths: paths[-1:],
    "top": lambda rng, paths: paths[rng.randrange(len(paths)) :],
    "bottom": lambda rng, paths: paths[: rng.randint(1, len(paths))],
    "one": lambda rng, paths: [rng.choice(paths)],
    "adapters": lambda _, paths: (
        [path for path in paths if path.endswith(("/a", "/b", "/bias", "/prompt"))] or paths[-1:]
    ),
    "all": lambda _, paths: paths,
}

# Most rewrites act on attention, so it is drawn more often than the rest.
_LAYER_NAMES = [
    *LAYERS,
    "attention",
    "attention",
    "attention",
    "soft_prompt",
    "lora",
    "stacked_scan",
]

programs = st.builds(
    Program,
    shape=st.tuples(*map(st.sampled_from, ([4, 7, 5, 6, 13, 8, 2, 1], [4, 5, 6, 3], [4, 6]))),
    stem=st.sampled_from(list(STEMS)),
    layers=st.lists(st.sampled_from(_LAYER_NAMES), min_size=2, max_size=5).map(tuple),
    head=st.sampled_from([*HEADS, "classifier", "language_model"]),
    freeze=st.sampled_from(list(FREEZES)),
    has_aux=st.booleans(),
    seed=st.integers(0, 9999),
)

_PADDED_LAYERS = [
    *["masked_attention"] * 4,
    *("scanned_attention", "zeroed_padding", "dense", "gated_mlp", "lora", "rotary"),
    *("grouped_attention", "library_attention", "norm", "dropout"),
]

padded_programs = st.builds(
    Program,
    shape=st.tuples(*map(st.sampled_from, ([8, 9, 7, 12, 4, 2], [9, 12, 8, 5], [4, 6]))),
    stem=st.sampled_from(["embedding", "counted_positions", "class_token", "features"]),
    layers=st.lists(st.sampled_from(_PADDED_LAYERS), min_size=1, max_size=4).map(tuple),
    head=st.sampled_from(["pooled", "tagged"]),
    freeze=st.sampled_from(list(FREEZES)),
    has_aux=st.booleans(),
    seed=st.integers(0, 9999),
)
