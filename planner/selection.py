"""Turns `trainable=` into one choice for each leaf of `params`: all of it, none, or a part."""

import fnmatch
import inspect
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from planner.errors import PlanError, did_you_mean
from planner.nodes import children_of
from planner.parts import Index, parse_index
from planner.roles import Role, roles_in
from planner.trees import call_types, param_paths, path_of, with_ancestors

Choice = bool | Index


class Chosen(tuple[Choice, ...]):
    """A selection that has already been made."""


def select(trainable: Any, params: Any, roles: Sequence[Role] | None = None) -> list[Choice]:
    """`roles` has one for each leaf. Without it, `params` is a plain tree."""
    if isinstance(trainable, Chosen):
        return list(trainable)
    paths, avals = param_paths(params), call_types(params, ())
    roles = roles_in(params) if roles is None else roles
    chosen: Sequence[Choice]
    if trainable is None:
        chosen = [role is Role.TRAINABLE for role in roles]
    elif (flags := _flags(trainable, params, paths)) is not None:
        chosen = [role.is_parameter and flag for role, flag in zip(roles, flags, strict=True)]
    else:
        chosen = _by_pattern(_patterns(trainable), params, paths, avals, roles)
    return [_can_train(aval) and choice for choice, aval in zip(chosen, avals, strict=True)]


def require_any(choices: Sequence[Choice]) -> None:
    if not any(choices):
        raise PlanError(
            "Nothing is trainable, so there is no gradient source: the selection leaves no "
            "floating-point parameter. Unfreeze or select at least one."
        )


def _flags(trainable: Any, params: Any, paths: Sequence[str]) -> list[bool] | None:
    """A flag for each leaf, unless `trainable` is patterns."""
    if _is_positional(trainable, params):
        return _by_position(trainable, params)
    if callable(trainable):
        _check_predicate(trainable)
        return list(map(bool, map(trainable, paths, jax.tree.leaves(params))))
    return None


def _check_predicate(predicate: Any) -> None:
    try:
        inspect.signature(predicate).bind("path", "leaf")
    except TypeError:
        raise PlanError(
            "A function given as trainable must take (path, leaf), as in "
            "`lambda path, leaf: path.endswith('bias')`."
        ) from None
    except ValueError:  # Some built-in functions have no signature to check.
        pass


def _can_train(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _is_bool(leaf: Any) -> bool:
    return isinstance(leaf, bool | np.bool_)


def _has_keys_of(trainable: Any, params: Any) -> bool:
    both_map = isinstance(trainable, Mapping) and isinstance(params, Mapping)
    return both_map and set(trainable) == set(params)


def _is_positional(trainable: Any, params: Any) -> bool:
    flags = jax.tree.leaves(list(trainable.values()) if isinstance(trainable, dict) else trainable)
    if not flags or not all(map(_is_bool, flags)):
        return False
    if not isinstance(trainable, dict) or _has_keys_of(trainable, params):
        return True
    return any(isinstance(entry, Mapping) for entry in trainable.values())


def _by_position(prefix: Any, params: Any) -> list[bool]:
    if _has_keys_of(prefix, params):
        # Any kind of mapping takes a plain dict of flags; its own order of leaves decides.
        children = children_of(params)
        if all(hasattr(key, "key") and key.key in prefix for key, _ in children):
            return [f for key, child in children for f in _by_position(prefix[key.key], child)]
    flags, structure = jax.tree.flatten(prefix)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise PlanError(
            f"trainable is a tree of bools, but no prefix of params' tree: {str(error)[:400]}\n"
            "Give it params' keys and containers, or select by pattern."
        ) from None
    pairs = zip(flags, subtrees, strict=True)
    return [bool(flag) for flag, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _patterns(trainable: Any) -> list[tuple[str, Any]]:
    """Each pattern with what it sets its matches to, in order."""
    if isinstance(trainable, Set):  # A set has no order, so exclusions go last.
        trainable = sorted(trainable, key=lambda text: (str(text).startswith("!"), str(text)))
    if isinstance(trainable, Mapping):
        entries = list(trainable.items())
    else:
        is_list = isinstance(trainable, Sequence) and not isinstance(trainable, str)
        entries = [(pattern, True) for pattern in (trainable if is_list else [trainable])]
    patterns = []
    for pattern, choice in entries:
        if not isinstance(pattern, str):
            raise PlanError(
                f"trainable holds {pattern!r}. Give a pattern, a list or dict of patterns, a "
                "function of (path, leaf) or a tree of bools."
            )
        choice = bool(choice) if _is_bool(choice) else choice
        if pattern.startswith("!") and choice is not True:
            raise PlanError(f"{pattern!r} takes whole leaves away, so its value must be True.")
        patterns.append((pattern[1:], False) if pattern.startswith("!") else (pattern, choice))
    return patterns


def _by_pattern(
    patterns: Sequence[tuple[str, Any]],
    params: Any,
    paths: Sequence[str],
    avals: Sequence[Any],
    roles: Sequence[Role],
) -> list[Choice]:
    under: dict[str, list[int]] = {}
    for position, path in enumerate(paths):
        for node in with_ancestors(path):
            under.setdefault(node, []).append(position)
    # A selection that only takes away starts from the default.
    only_removes = bool(patterns) and all(choice is False for _, choice in patterns)
    chosen: list[Choice] = [only_removes and role is Role.TRAINABLE for role in roles]
    problems = []
    for pattern, choice in patterns:
        nodes = [pattern] if pattern in under else _matches(pattern, list(under))
        matched = dict.fromkeys(position for node in nodes for position in under[node])
        floats = [position for position in matched if _can_train(avals[position])]
        allowed = [
            k
            for k in floats
            if roles[k].is_parameter
            or choice is False
            or (roles[k] is Role.BUFFER and paths[k] == pattern)
        ]
        if not matched:
            problems.append(f"{pattern!r} matches no parameter{_suggest(pattern, list(under))}")
        elif choice is not False and not floats:
            first = next(iter(matched))
            problems.append(
                f"{pattern!r} asks for {paths[first]!r}, whose dtype {avals[first].dtype} has no "
                "gradient; leave it out, or store it as floating point."
            )
        elif choice is not False and not allowed:
            problems.append(_no_parameter(pattern, paths[floats[0]], roles[floats[0]]))
        elif not _is_bool(choice):
            _refuse_part_of_list(pattern, choice, set(nodes), params)
        for k in allowed:
            chosen[k] = (
                choice if _is_bool(choice) else parse_index(choice, avals[k].shape, paths[k])
            )
    if problems:
        raise PlanError("In trainable: " + "\n".join(problems))
    return chosen


def _no_parameter(pattern: str, path: str, role: Role) -> str:
    if role is Role.STATISTIC:
        return f"{pattern!r} asks for {path!r}, a statistic, which never trains; leave it out."
    return (
        f"{pattern!r} matches no parameter, only state such as {path!r}; to train that all the "
        "same, give its whole path."
    )


def _refuse_part_of_list(pattern: str, part: Any, nodes: set[str], params: Any) -> None:
    """`blocks[4:]` looks like the top layers of a list, but would cut rows from all of them."""
    pending = [("", params)]
    while pending:
        path, node = pending.pop()
        named = [(f"{path}/{path_of([k])}".removeprefix("/"), x) for k, x in children_of(node)]
        pending += named
        if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not named:
            continue
        # A pair such as (kernel, bias) is one layer, and a list of kernels is several.
        ranks = {len(child.shape) if hasattr(child, "shape") else None for _, child in named}
        holds_layers = None in ranks or (len(ranks) == 1 and len(named) > 1)
        if holds_layers and (path in nodes or all(name in nodes for name, _ in named)):
            example = named[part][0][0] if isinstance(part, slice) and named[part] else named[-1][0]
            raise PlanError(
                f"{pattern!r} gives a part, which would index every array in the list {path!r}. "
                f"To choose among its layers, name them: {example!r}."
            )


def _matches(pattern: str, nodes: Sequence[str]) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(pattern.removesuffix("/"))).match, nodes))


def _suggest(pattern: str, nodes: Sequence[str]) -> str:
    if _matches(f"*/{pattern}", nodes):
        return f"; a pattern starts at the root, so did you mean {f'*/{pattern}'!r}?"
    keys = sorted({node.rpartition("/")[2] for node in nodes})
    known = [*nodes, *keys]
    if "*" in pattern:  # Offer the same pattern with one word changed, where that matches.
        words = [word for word in re.findall(r"[^*/]+", pattern) if word not in keys]
        respelled = [pattern.replace(word, key) for word in words for key in keys[:500]]
        known = [other for other in respelled if _matches(other, nodes)]
    clause = did_you_mean(pattern, known)
    return clause if clause != "." else f"; params has {', '.join(map(repr, nodes[:8]))}, ..."
