"""The constrained MDP."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
from jax import Array

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.switch import is_tuned
from rescrl_jax.linalg.dense import Dense
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.linalg.structure import pack
from rescrl_jax.linalg.transitions import Transitions
from rescrl_jax.model import arrays, checks
from rescrl_jax.model.constraints import Constraint, Rule
from rescrl_jax.model.criteria.criterion import Criterion
from rescrl_jax.model.criteria.discounted import Discounted
from rescrl_jax.model.gymnasium import read_environment
from rescrl_jax.model.memory import require_problem_fits


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class CMDP:
    """A discounted MDP with constraints, as a pytree. Make one with `from_arrays`.

    Its data stays in NumPy float64 until it is traced, so it serves either precision.
    """

    _transitions: Transitions
    _signals: Array  # (state, action, 1 + constraint): r, then each u, negated for `at_most`
    _scales: Array  # (constraint,)
    thresholds: Array  # (constraint,) as the user gave them
    discount: Array  # ()
    initial: Array  # (state,)
    action_mask: Array | None  # (state, action), or None if every action is allowed
    _rules: tuple[Rule, ...] = field(metadata={"static": True})
    state_names: arrays.Names = field(metadata={"static": True})
    action_names: arrays.Names = field(metadata={"static": True})

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        reward: Any,
        discount: float,
        constraints: Mapping[str, Constraint] | None = None,
        initial: Any = None,
        action_mask: Any = None,
        *,
        action_first: bool = False,
        state_names: Sequence[Any] | None = None,
        action_names: Sequence[Any] | None = None,
    ) -> "CMDP":
        """Check a model, and choose the kernel that suits its structure.

        Args:
            transitions: an (S, A, S) array, a SciPy sparse (S·A, S) matrix with row s·A + a, or
                a list of sparse (S, S) matrices, one for each action. Rounded rows are
                renormalised.
            reward: by state (S,), by state and action (S, A), or by transition. Any may be sparse.
            discount: γ, in [0, 1).
            constraints: a name for each `at_least` or `at_most`.
            initial: the start distribution ρ. The default is uniform.
            action_mask: (S, A), false where an action is unavailable. Its data is ignored.
            action_first: tables by transition are in pymdptoolbox's order, (A, S, S).
            state_names: labels that results and errors use.
            action_names: the same for actions.
        """
        discount = checks.discount(discount)
        constraints = _checked(constraints)
        rows = arrays.read_rows(transitions, "transitions", action_first)
        pairs, states = rows.shape
        count = rows.size if checks.is_traced(rows) or arrays.is_sparse(rows) else (rows != 0).sum()
        require_problem_fits(states, pairs // states, int(count), len(constraints))
        space = arrays.read_space(rows.shape, action_mask, state_names, action_names)
        if not checks.is_traced(rows):
            rows = arrays.read_probabilities(rows, space)

        def read(signal: Any, what: str) -> Any:
            return arrays.read_signal(signal, what, space, lambda: rows, action_first)

        signals = [read(reward, "reward")]
        rules, thresholds, scales = [], [], []
        for name, given in constraints.items():
            signals.append(given.sign * read(given.signal, f"the signal of {name!r}"))
            relative = isinstance(given.scale, str) and given.scale == "threshold"
            rules.append(Rule(name, given.sign, given.hard, given.per_step, relative))
            thresholds.append(_threshold(given.threshold, rules[-1]))
            what = f"the scale of {name!r}"
            scales.append(
                checks.single(checks.positive(1 if relative else given.scale, what), what)
            )
        return cls(
            Dense(rows.reshape(states, -1, states)) if checks.is_traced(rows) else pack([rows])[0],
            checks.array_module(signals).stack(signals, axis=-1),
            checks.as_floats(scales, "scale"),
            checks.as_floats(thresholds, "threshold"),
            discount,
            arrays.read_initial(initial, space),
            space.mask,
            tuple(rules),
            space.state_names,
            space.action_names,
        )

    @classmethod
    def from_gymnasium(
        cls, env: Any, discount: float, constraints: Mapping[str, Constraint] | None = None
    ) -> "CMDP":
        """Read a Gymnasium environment that has a `P` table, such as FrozenLake or Taxi.

        A terminating transition earns its signals, and nothing is earned after it. A constraint's
        signal is an array, or a function `(state, action, next_state, reward, terminated)`.
        States keep their numbers. If an episode can end in a state that is also passed through,
        as in Taxi, one more state is added, last, for having ended.

        Only `P` is read. A time limit is ignored, and a warning names anything else that it leaves
        out, such as a wrapper that changes the rewards.
        """
        return cls.from_arrays(discount=discount, **read_environment(env, _checked(constraints)))

    def replace(
        self,
        *,
        reward: Any = None,
        utilities: Any = None,
        thresholds: Any = None,
        discount: Any = None,
        initial: Any = None,
    ) -> "CMDP":
        """A copy with other numbers, in the user's signs. They may be traced.

        `utilities` and `thresholds` map constraints' names to values, or have one for each.
        """
        space = arrays.Space(
            self.num_states, self.num_actions, self.action_mask, self.state_names, self.action_names
        )
        names, changes, signals = self.constraint_names, {}, {}
        if reward is not None:
            signals[0] = arrays.read_signal(reward, "reward", space, self.transition_matrix)
        if utilities is not None:
            for i, signal in checks.by_constraint(utilities, names, "utilities").items():
                signals[1 + i] = self._rules[i].sign * arrays.read_signal(
                    signal, f"the signal of {names[i]!r}", space, self.transition_matrix
                )
        if signals:
            changes["_signals"] = _with_columns(self._signals, signals)
        if thresholds is not None:
            given = checks.by_constraint(thresholds, names, "thresholds")
            read = {i: _threshold(value, self._rules[i]) for i, value in given.items()}
            changes["thresholds"] = _with_columns(self.thresholds, read)
        if discount is not None:
            changes["discount"] = checks.discount(discount)
        if initial is not None:
            changes["initial"] = arrays.read_initial(initial, space)
        return dataclasses.replace(self, **changes)

    @property
    def num_states(self) -> int:
        return self._signals.shape[-3]

    @property
    def num_actions(self) -> int:
        return self._signals.shape[-2]

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return tuple(rule.name for rule in self._rules)

    @property
    def reward(self) -> Array:
        """r, by (state, action)."""
        return self._signals[..., 0]

    @property
    def utilities(self) -> Array:
        """The constraints' signals in the user's signs, by (constraint, state, action)."""
        xp = checks.array_module(self._signals)
        return xp.moveaxis(self._signals[..., 1:], -1, -3) * self._signs[:, None, None]

    def transition_matrix(self) -> scipy.sparse.csr_array:
        """P as a SciPy (S·A, S) matrix with row s·A + a."""
        return self._transitions.to_scipy()

    def __repr__(self) -> str:
        if not hasattr(self._signals, "shape"):
            return "CMDP(...)"
        return (
            f"CMDP(states={self.num_states}, actions={self.num_actions}, "
            f"discount={self.discount}, constraints={self.constraint_names})"
        )

    @property
    def _criterion(self) -> Criterion:
        kernel = self._transitions if is_tuned() else Reference(self._transitions)
        return Discounted(kernel, self._signals, self.initial, self.action_mask, self.discount)

    @property
    def _signs(self) -> np.ndarray:
        return np.array([rule.sign for rule in self._rules], self._signals.dtype)

    @property
    def _totals(self) -> Array:
        """The thresholds as discounted totals, in the user's signs."""
        per_step = np.array([rule.per_step for rule in self._rules], bool)
        xp = checks.array_module(self.thresholds, self.discount)
        return xp.where(per_step, self._criterion.total(self.thresholds), self.thresholds)

    @property
    def _bounds(self) -> Array:
        """b: the least that each column of `_signals` should total."""
        return self._signs * self._totals

    @property
    def _units(self) -> Array:
        """The unit in which each constraint's loosening is priced."""
        relative = np.array([rule.relative for rule in self._rules], bool)
        xp = checks.array_module(self._totals, self._scales)
        return xp.where(relative, abs(self._totals), self._scales)

    def _unlabelled(self) -> "CMDP":
        """Labels are static, so compiled code is shared only by problems without them."""
        return dataclasses.replace(self, state_names=None, action_names=None)


def _checked(constraints: Mapping[str, Constraint] | None) -> Mapping[str, Constraint]:
    constraints = {} if constraints is None else constraints
    if not isinstance(constraints, Mapping) or not all(
        isinstance(name, str) and isinstance(given, Constraint)
        for name, given in constraints.items()
    ):
        raise ValueError(
            "constraints must map names to constraints, as in {'cost': rc.at_most(cost, 3.0)}"
        )
    return constraints


def _threshold(value: Any, rule: Rule) -> Any:
    what = f"the threshold of {rule.name!r}"
    threshold = checks.single(checks.finite(value, what), what)
    if rule.relative and not rule.hard:
        checks.require(
            threshold != 0, threshold, what, "non-zero to be priced as a share of itself"
        )
    return threshold


def _with_columns(array: Any, columns: dict[int, Any]) -> Any:
    if not columns:
        return array
    merged = [columns.get(i, array[..., i]) for i in range(array.shape[-1])]
    return checks.array_module(merged).stack(merged, axis=-1)
