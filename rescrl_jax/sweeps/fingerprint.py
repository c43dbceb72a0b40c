"""Recognising a sweep, so that a checkpoint is never mixed with another sweep's.

Only what the user gave is hashed, and not how it is stored, so a later release can resume.
Fields that have their default are left out for the same reason. A function is recognised by the
program that it traces to, because equal optax schedules do not compare equal.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rescrl_jax.algorithms.exact import Exact
from rescrl_jax.algorithms.parametric import FeaturePolicy, ParametricPD
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.algorithms.respg import ResPGPD
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import NoRelaxation
from rescrl_jax.model.price import Price
from rescrl_jax.model.values import on_device
from rescrl_jax.sweeps.axes import Grid


def fingerprint(grid: Grid, options: tuple[Any, ...]) -> str:
    digest = hashlib.sha256()
    for part in _parts(grid, options):
        if isinstance(part, str):
            digest.update(f"{len(part)}:{part}".encode())
        else:
            digest.update(f"{np.shape(part)}".encode())
            # Generated data can differ in its last bits between machines and NumPy versions.
            bits = np.array(part, "<f8", ndmin=1).view("<u8")
            digest.update(np.ascontiguousarray((bits + 2**11) >> 12).data)
    return digest.hexdigest()


def _parts(grid: Grid, options: tuple[Any, ...]) -> Iterator[Any]:
    yield repr((grid.shape, options))
    for name, values in grid.over.items():
        yield from (name, values)
    for problem in grid.problems:
        matrix = problem.transition_matrix()
        yield from (matrix.indptr, matrix.indices, matrix.data, problem.reward, problem.utilities)
        yield from (problem.thresholds, problem._units, problem.discount, problem.initial)
        yield "" if problem.action_mask is None else problem.action_mask
        yield repr(
            [(rule.sign, rule.hard, rule.per_step, rule.relative) for rule in problem._rules]
        )
        yield repr(problem.constraint_names)
    problem = grid.problems[0]
    for cost in grid.costs:
        yield from _settings(cost, problem)
    for algorithm in grid.algorithms:
        if type(algorithm) in (Exact, ResPGPD, ResOPGPD, ParametricPD):
            yield from _settings(algorithm, problem)
        else:
            yield from (repr((algorithm.steps, getattr(algorithm, "window", None))),)
            yield from jax.tree.leaves(algorithm)
            yield _program(_first_step, *on_device((problem._unlabelled(), algorithm)))


def _settings(owner: Any, problem: CMDP) -> Iterator[Any]:
    yield type(owner).__name__
    for field in dataclasses.fields(owner):
        value: Any = getattr(owner, field.name)
        default: Any = field.default
        if value is default or np.array_equal(value, default):
            continue
        yield field.name
        if isinstance(value, FeaturePolicy):
            yield from jax.tree.leaves(value)
            yield _program(_first_logits, on_device(value))
        elif field.name == "schedule":
            yield _program(value, jnp.int32(0))
        elif field.name == "fn":
            yield _program(value, jnp.zeros(len(problem._rules)))
        elif callable(value):
            yield _program(lambda x, make=value: _first_update(make(x[0]), x), jnp.zeros(2))
        else:
            yield "" if value is None else value


def _program(function: Callable[..., Any], *inputs: Any) -> str:
    """The function's StableHLO, which holds its constants too."""
    traced = jax.jit(lambda *inputs: function(*inputs)).trace(*inputs)
    return traced.lower(lowering_platforms=("cpu",)).as_text()


def _first_step(problem: CMDP, algorithm: Any) -> Any:
    price = Price.of(problem, NoRelaxation())
    return algorithm.step(problem, price, algorithm.init(problem, price, jax.random.PRNGKey(0)))


def _first_logits(policy: FeaturePolicy) -> Any:
    return policy.apply(policy.init(jax.random.PRNGKey(0), policy.features), policy.features)


def _first_update(optimizer: Any, at: jax.Array) -> Any:
    return optimizer.update(at, optimizer.init(at), at)
