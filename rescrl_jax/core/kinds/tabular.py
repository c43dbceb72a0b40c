"""A tabular problem, whose policies are probabilities and get a certificate."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.widths import Footprint
from rescrl_jax.core.certificate import certify, certify_differentiably
from rescrl_jax.core.kinds.kind import Judging, Kind, Subject
from rescrl_jax.core.methods import Method, require_array, unserved
from rescrl_jax.core.solution import Point, Solution
from rescrl_jax.model.endless import require_an_end
from rescrl_jax.model.labels import numbering_of
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.stacking import unify


class Certified(Kind[Problem]):
    serves = Problem
    has_certificate = True

    def judge(self, subject: Subject, judging: Judging) -> Solution:
        assert subject.policy is not None
        assert subject.tolerance is not None
        policy = subject.policy.reshape(self.problem.reward.shape)
        point = Point(policy, subject.relaxation, subject.multiplier)
        measure = certify_differentiably if judging.differentiable else certify
        return measure(self.problem, judging.cost, point, subject.tolerance, subject.guess)

    def subject(self, method: Method, state: PyTree, steps: Array) -> Subject:
        guess = None
        if self.problem.footprint.iterates and (guess := method.values_guess(state)) is None:
            guess = jnp.zeros((len(state.policy), 1 + len(state.multiplier)))
        tolerance = jnp.asarray(method.status_tolerance, float)
        return Subject(state.relaxation, state.multiplier, steps, state.policy, tolerance, guess)

    def identity(self) -> Iterator[object]:
        problem, constraints = self.problem, self.problem.constraints
        matrix = problem.transition_matrix()
        yield from (matrix.indptr, matrix.indices, matrix.data, problem.reward, problem.utilities)
        yield from (problem.thresholds, constraints.units, problem.discount, problem.initial)
        yield "" if problem.action_mask is None else problem.action_mask
        yield repr([(r.sign, r.hard, r.per_step, r.relative) for r in constraints.rules])
        yield repr(problem.constraint_names)
        if problem.criterion != "discounted":
            yield problem.criterion
        if problem.goals is not None:
            yield problem.goals
        if problem.horizon:
            matrices, which = problem.matrices()
            yield from (which, problem.final_values)
            for timed in matrices:
                yield from (timed.indptr, timed.indices, timed.data)

    def later_identity(self) -> list[object]:
        return jax.tree.leaves(self.problem.outcomes())

    def numbering(self) -> str | None:
        return numbering_of(self.problem.state_names, self.problem.action_names)

    @property
    def variables(self) -> tuple[str, ...]:
        return () if self.problem.is_compiled else ("mixture_weights", "mixture_actions")

    def __str__(self) -> str:
        return f"{self.problem.num_states:,} states"

    def require_served(self, method: Method) -> None:
        if self.problem.criterion not in method.criteria:
            raise unserved(method.name, self.problem)

    def require_solvable(self) -> None:
        require_an_end(self.problem)

    def first_key(self, key: Array | None) -> Array | None:
        """With no seed, the first policy is uniform."""
        return key

    def judging_key(self, key: Array | None) -> None:
        return None

    def check_state(self, method: Method, state: PyTree) -> None:
        require_array(method, state, "policy", (self.problem.num_states, self.problem.num_actions))

    def is_neural(self, method: Method) -> bool:
        return method.is_neural

    def footprint(self, method: Method) -> Footprint:
        return super().footprint(method) if method.is_neural else self.problem.footprint

    @classmethod
    def unified(cls, problems: Sequence[Problem], samples: bool) -> list[Problem]:
        return unify(problems, samples)
