"""`rc.CMDP`: the problem, with a constructor for each way of giving one.

A reader is imported when it is called, as most of them need pandas.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from rescrl_jax.aliases import Label
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model.constraints import Constraint, checked_constraints
from rescrl_jax.model.criteria import choice
from rescrl_jax.model.editing import EditableProblem, FinalReward, States

if TYPE_CHECKING:
    import pandas


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class CMDP(EditableProblem):
    """An MDP with constraints, as a pytree. Make one with `from_arrays`, or a constructor below.

    Its data stays in NumPy float64 until it is traced, so it works in either precision.
    """

    @classmethod
    def from_function(
        cls,
        outcomes: Callable[[Any, Any], Iterable[tuple[float, Any, Mapping[str, float]]] | None],
        start: Label | list[Label] | Mapping[Any, float],
        actions: Iterable[Any] | Callable[[Any], Iterable[Any]],
        *,
        discount: float | None = None,
        horizon: int | None = None,
        long_run: bool = False,
        constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        rates: Callable[[Any, Any], Mapping[str, float]] | bool | None = None,
        terminal: States | Callable[[Any], bool] | None = None,
        final_reward: FinalReward | None = None,
        must_reach: States | Callable[[Any], bool] | None = None,
        max_states: int = 1_000_000,
    ) -> Self:
        """Build a model by exploring from `start`. States and actions are any hashable values.

        The arguments that are not described here are those of `load_problem`.

        Args:
            outcomes: a function of `(state, action)` that yields (probability, next state, dict of
                signals). An omitted signal is 0. An action with no outcomes is unavailable there.
            start: a state, a list to start in uniformly, or a dict of probabilities.
            actions: a list, or a function from a state to a list.
            rates: for continuous time. An outcome then has a rate in place of a probability, and
                earns its signals on the jump. `rates(state, action)` gives the signals that accrue
                per unit of time. Pass True if there are none.
            terminal: the terminal states: a state, a list, or a predicate. True makes every state
                with no available action terminal.
            final_reward: a function of the state, or a dict by state.
            must_reach: a state, a list, or a predicate.
            max_states: a model with more states raises an error.

        >>> def sell(stock, price):
        ...     yield 1 / price, stock - 1, {"reward": price}
        ...     yield 1 - 1 / price, stock, {"days": 1}
        >>> CMDP.from_function(sell, 3, [1, 2, 4], discount=1, terminal=0, constraints=["days<=4"])
        CMDP(states=4, actions=3, discount=1.0, constraints=('days',))
        """
        from rescrl_jax.io.building import Asked, build_problem
        from rescrl_jax.io.function_model import explore

        asked = Asked(discount, horizon, long_run, final_reward, must_reach)
        model = explore(outcomes, start, actions, rates, terminal, asked, max_states)
        return build_problem(cls, model, asked, constraints, None, minimize, maximize)

    @classmethod
    def from_log(
        cls,
        log: "str | os.PathLike[str] | pandas.DataFrame",
        *,
        discount: float | None = None,
        horizon: int | None = None,
        long_run: bool = False,
        constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
        start: Label | list[Label] | Mapping[Any, float] = None,
        terminal: States | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        decimal: str | None = None,
        final_reward: FinalReward | str | None = None,
        must_reach: States | None = None,
        columns: Mapping[str, str] | None = None,
        drop_unlogged: bool = False,
    ) -> Self:
        """Estimate a tabular MDP from a DataFrame or CSV of logged steps, by counting transitions.

        It needs the columns state and action. It reads next_state, episode, step, terminated,
        truncated and done, and any others are signals. Unlogged state–action pairs are unavailable.
        The estimated model's optimal policy tends to violate the constraints in the real system:
        see `promise` for a high-confidence bound. `load_problem` describes the other arguments.

        Args:
            columns: the log's own name for any of those, as in `{"state": "miles"}`.
            drop_unlogged: drop the transitions into states that have no logged steps.
        """
        from rescrl_jax.io.building import Asked, Reading, build_problem
        from rescrl_jax.io.sources import read_model
        from rescrl_jax.io.text import naming

        with naming(log):
            reading = Reading(terminal, decimal, horizon, is_log=True, long_run=long_run)
            reading = reading._replace(columns=columns, drop_unlogged=drop_unlogged)
            model = read_model(log, reading)
            asked = Asked(discount, horizon, long_run, final_reward, must_reach)
            return build_problem(cls, model, asked, constraints, start, minimize, maximize)

    @classmethod
    def from_gymnasium(
        cls,
        env: object,
        discount: float | None = None,
        constraints: Mapping[str, Constraint] | None = None,
        *,
        horizon: int | None = None,
        final_reward: ArrayLike | None = None,
        long_run: bool = False,
    ) -> Self:
        """Read a Gymnasium environment that has a `P` table, such as FrozenLake or Taxi.

        A terminating transition earns its signals, and nothing is earned after it. A constraint's
        signal is an array, or a function `(state, action, next_state, reward, terminated)`.
        States keep their indices. If an episode can end in a state that is not always terminal,
        as in Taxi, one absorbing terminal state is appended.

        Only `P` is read, so give a time limit as `horizon`. Any other behaviour that `P` omits,
        such as a wrapper that changes the rewards, raises an error.
        """
        from rescrl_jax.io.gymnasium import read_environment

        chosen = choice.choose(discount, horizon, long_run)
        model = read_environment(env, checked_constraints(constraints), chosen, final_reward)
        return cls.from_arrays(discount=discount, horizon=horizon, long_run=long_run, **model)
