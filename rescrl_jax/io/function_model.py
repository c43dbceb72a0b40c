"""Building a model from a function that lists the outcomes of a state and an action."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.aliases import Label
from rescrl_jax.core.progress import ticking
from rescrl_jax.io.building import Asked, ModelFile
from rescrl_jax.io.exploring import Exploration, OutcomeFunction, asking, finite, mistake
from rescrl_jax.io.rows import Rows
from rescrl_jax.model import checks
from rescrl_jax.model.criteria.choice import choose
from rescrl_jax.model.labels import Values, several

_Actions = Iterable[Label] | Callable[[Label], Iterable[Label]]
_Rates = Callable[[Label, Label], Mapping[str, float]] | bool | None


def explore(
    outcomes: OutcomeFunction,
    start: object,
    actions: _Actions,
    rates: _Rates,
    terminal: object,
    asked: Asked,
    max_states: int,
) -> ModelFile:
    """The arguments are those of `CMDP.from_function`."""
    _require_functions(outcomes, rates, asked)
    with asking("start", "it must be a hashable state, a list of them, or a dict of probabilities"):
        starts = (
            start if isinstance(start, Mapping) else dict.fromkeys(several(start) or [start], 1)
        )
    is_terminal, named = _ends(terminal)
    with ticking() as tick:
        found = Exploration(starts, checks.whole(max_states, "max_states", least=1), tick)
        found.run(outcomes, _actions_of(actions, is_terminal))
    states = Values(found.states.labels)
    owner = np.array(found.owner, int)
    _require_ends(states, owner, is_terminal, named, is_any=terminal is True)
    initial = _initial(found, starts, is_distribution=isinstance(start, Mapping))

    chance, successor = found.moves()
    every_pair = np.arange(len(owner))
    pair_of_row = np.repeat(every_pair, np.diff([0, *found.ends]))
    sums = np.bincount(pair_of_row, chance, len(owner))
    by_time = _by_time(found, rates)
    clock = sums.max() or 1.0
    if rates:
        # Uniformisation (Jensen 1953) at the highest total rate. The spare rate is a self-loop.
        pair_of_row = np.append(pair_of_row, every_pair)
        successor = np.append(successor, owner)
        chance = np.append(chance, clock - sums) / clock
    elif (wrong := abs(sums - 1) > checks.ROUNDING).any():
        pair = wrong.argmax()
        raise ValueError(
            f"{found.place(pair)}: the probabilities sum to {sums[pair]:.9g}, but must sum to 1"
        )
    else:
        chance = chance / checks.renormaliser(sums)[pair_of_row]
    pairs = owner * len(found.actions) + found.action
    if (twice := pd.Index(pairs).duplicated()).any():
        raise ValueError(f"{found.place(twice.argmax())}: that action is listed more than once")
    rows = Rows(
        pairs[pair_of_row], successor, chance, states, Values(found.actions.labels)
    ).compacted()
    # Each set of signals that is given together, and where it first occurs.
    together = {group: found.place_of_row(row) for group, row in found.names.items()}
    together |= {frozenset([name]): place for name, (_, place) in by_time.items()}
    names = sorted({name for group in together for name in group}, key=str)

    def signal(name: str) -> Any:
        _require_spelling(name, names, together)
        values = found.column(name)
        if rates:
            values = np.pad(values, (0, len(owner)))
            values += by_time[name][0][pair_of_row] / clock if name in by_time else 0
            values *= clock if asked.long_run else 1
        return rows.signal(values)

    accruing = frozenset(by_time) if rates else None
    return ModelFile(rows.arguments(initial), names, signal, accruing=accruing, has_start=True)


def _require_functions(outcomes: object, rates: object, asked: Asked) -> None:
    """Rates also need a criterion that has a meaning in continuous time."""
    criterion = choose(asked.discount, asked.horizon, asked.long_run).name
    if not callable(outcomes) or not (isinstance(rates, bool | None) or callable(rates)):
        raise ValueError("outcomes must be a function of (state, action), and rates one or True")
    if rates and criterion not in ("long_run", "episodic"):
        raise ValueError("rates need long_run=True, or the episodic criterion (discount=1)")


def _initial(
    found: Exploration, starts: Mapping[Label, float], *, is_distribution: bool
) -> np.ndarray:
    """(state,) the weight of each start."""
    initial = np.zeros(len(found.states))
    initial[found.starts] = checks.non_negative(list(starts.values()), "a probability in start")
    if is_distribution:
        checks.distribution(initial, "start", initial.shape)
    return initial


def _require_ends(
    states: Values,
    owner: np.ndarray,
    is_terminal: Callable[[Label], bool],
    named: set[Label],
    is_any: bool,
) -> None:
    """`owner` is each pair's state. With `is_any`, every state that has no pair is terminal."""
    for number in np.flatnonzero(np.bincount(owner, minlength=len(states)) == 0):
        if not is_any and not is_terminal(states[number]):
            raise ValueError(
                f"state {states[number]!r} has no action with an outcome. If it is terminal, "
                "name it in terminal=, or pass terminal=True."
            )
    if not len(owner):
        raise ValueError("every start state is terminal, so there is no action to choose")
    # With a typo in its name, episodes would continue past the intended terminal state.
    if missed := named.difference(states):
        raise ValueError(
            f"the terminal state {min(missed, key=str)!r} is never reached. Check its name, or if "
            "it may be unreachable, give terminal= as a predicate on states."
        )


def _ends(terminal: object) -> tuple[Callable[[Label], bool], set[Label]]:
    """A predicate for terminal states, and the states that were named as such."""
    if callable(terminal):
        return terminal, set()
    named = set() if terminal is True or terminal is False else set(several(terminal))
    return named.__contains__, named


def _actions_of(
    actions: _Actions, is_terminal: Callable[[Label], bool]
) -> Callable[[Label], Iterable[Label]]:
    if isinstance(actions, str) or not (callable(actions) or hasattr(actions, "__iter__")):
        raise ValueError(
            f"actions is {actions!r}, but must be a list, or a function from a state to a list"
        )
    fixed = [] if callable(actions) else list(actions)

    def actions_of(state: Label) -> Iterable[Label]:
        try:
            if is_terminal(state):
                return ()
            return list(actions(state)) if callable(actions) else fixed
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(
                f"state {state!r}: its actions could not be listed: {cause}"
            ) from error

    return actions_of


def _by_time(found: Exploration, rates: _Rates) -> dict[str, tuple[np.ndarray, str]]:
    """For each signal, its rate per unit of time by pair, and where it first occurs."""
    if not callable(rates):
        return {}
    given: list[dict[str, float]] = []
    for state, action in zip(found.owner, found.action, strict=True):
        try:
            given.append({**rates(found.states.labels[state], found.actions.labels[action])})
        except Exception as error:
            raise mistake(error, found.place(len(given)), "rates must give a dict") from error
    by_time = {}
    for name in set().union(*given):
        column = [signals.get(name, 0) for signals in given]
        first = next(pair for pair, signals in enumerate(given) if name in signals)
        by_time[name] = finite(column, f"the signal {name!r}", found.place), found.place(first)
    return by_time


def _require_spelling(name: str, names: list[Any], together: Mapping[frozenset[Any], str]) -> None:
    """An omitted signal is 0, so a typo in one branch would silently give a wrong answer.

    A name that resembles a requested one, and never occurs together with it, is treated as a typo.
    """
    if name not in names:
        raise checks.unknown("signal", name, names)
    for other in names:
        if other == name or any({name, other} <= group for group in together):
            continue
        texts = name.casefold(), str(other).casefold()
        is_numbered = len({text[:-1] for text in texts}) == 1 and not texts[0][-2:].isalpha()
        is_close = difflib.SequenceMatcher(None, *texts).ratio() >= 0.75
        if is_close and texts[0][:1] == texts[1][:1] and not is_numbered:
            place = next(place for group, place in together.items() if other in group)
            raise ValueError(
                f"{place}: the signal {other!r} looks like a typo for {name!r}. If they are two "
                "signals, give both in some outcome, even as 0."
            )
