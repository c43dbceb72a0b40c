"""An environment in JAX, whose policies are judged by fresh episodes."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.cache import digest
from rescrl_jax.core.estimate import estimate, reconciled
from rescrl_jax.core.kinds.kind import Judging, Kind, Subject, Training
from rescrl_jax.core.methods import Method, method_of
from rescrl_jax.core.solution import OF_ESTIMATES, Solution, Status
from rescrl_jax.model.environment import Environment, code_of
from rescrl_jax.model.playing import play

_COPIES_OF_AN_EPISODE = 4  # that evaluation holds at once


class Simulated(Kind[Environment]):
    serves = Environment

    def judge(self, subject: Subject, judging: Judging) -> Solution:
        assert judging.key is not None
        solution = estimate(
            self.problem,
            judging.cost,
            functools.partial(judging.algorithm.act, subject.parameters),
            key=judging.key,
            is_answer=judging.is_answer,
            worst_in_training=jnp.inf if subject.worst_totals is None else subject.worst_totals,
        )
        is_finite = jnp.isfinite(subject.multiplier).all()
        for leaf in jax.tree.leaves(subject.parameters):
            is_finite &= ~jnp.isnan(leaf).any()
        status = jnp.where(is_finite, solution.status, Status.NONFINITE.value)
        multiplier = subject.multiplier
        if judging.is_answer and (is_wanted := method_of(judging.algorithm).reconciles_multiplier):
            nearest = reconciled(self.problem, judging.cost, solution, multiplier)
            multiplier = jnp.where(is_wanted(judging.algorithm), nearest, multiplier)
        return solution.replace(multiplier=multiplier, status=status)

    def probe(self, method: Method, state: PyTree) -> PyTree:
        act = functools.partial(method.algorithm.act, method.parameters(state))
        return play(
            self.problem, jax.vmap(act), jax.random.PRNGKey(0), width=2, refills=False
        ).tally

    def identity(self) -> Iterator[object]:
        problem, constraints = self.problem, self.problem.constraints
        yield repr((constraints.rules, problem.horizon, problem.evaluation_episodes))
        yield from (problem.thresholds, constraints.units, code_of(problem))
        yield repr(np.asarray(problem.actions).tolist())

    def training(self) -> Training:
        problem = self.problem
        known = code_of(problem)
        code = known if isinstance(known, str) else known.digest
        simulator = code and digest(code, problem.horizon, str(problem.actions))
        return super().training()._replace(simulator=simulator)

    @property
    def variables(self) -> tuple[str, ...]:
        return OF_ESTIMATES

    def __str__(self) -> str:
        return "an Environment"

    def numbers_held(self, method: Method) -> int:
        episode = sum(self.problem.sizes) + 1 + len(self.problem.constraints)
        evaluation = _COPIES_OF_AN_EPISODE * self.problem.evaluation_episodes * episode
        return max(super().numbers_held(method), evaluation)
