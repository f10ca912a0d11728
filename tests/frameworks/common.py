import jax
import jax.numpy as jnp
import numpy as np

from planner.trees import leaf_paths


def normal(*shape, seed=0):
    return jnp.array(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def by_path(tree):
    """The arrays of a tree as NumPy's, with keys as their bits and without NNX's `/value`."""
    return {
        path.removesuffix("/value"): np.array(
            jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        )
        for path, x in zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True)
    }


def assert_same(got, want, tolerance=1e-5):
    """The same paths, and values that agree to a share of the largest float in the tree."""
    got, want = by_path(got), by_path(want)
    assert want and got.keys() == want.keys()
    scale = max((np.abs(x).max() for x in want.values() if x.dtype.kind == "f"), default=0)
    for path, array in want.items():
        allowed = tolerance * scale * (array.dtype.kind == "f")
        np.testing.assert_allclose(got[path], array, rtol=0, atol=allowed, err_msg=path)
