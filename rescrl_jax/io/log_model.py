"""A log of steps, and the tabular MDP estimated from its counts."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.log_episodes import UNSEEN, read_episodes, refuse_unknown_flags
from rescrl_jax.io.log_pooling import step_that_differs
from rescrl_jax.io.log_successors import hides_its_end, read_successors, transition_probabilities
from rescrl_jax.io.rows import Rows
from rescrl_jax.io.sheet import Sheet, sheet_of
from rescrl_jax.markov.graphs import reaching, strong_components
from rescrl_jax.model import checks
from rescrl_jax.model.labels import Values

# Each column, and the other names by which it is known.
_COLUMNS = {
    "state": "s obs observation observations states current_state from_state idstatefrom",
    "action": "a act actions idaction",
    "next_state": "sp s' s2 s_prime s_next next_s next_obs obs_next next_observation "
    "next_observations next_states state_next new_state to_state idstateto",
    "reward": "r rew rewards",
    "episode": "episode_id episode_index episode_number ep eps_id trajectory trajectory_id traj "
    "traj_id",
    "step": "t timestep step_id step_index step_number",
    "terminated": "terminal terminals terminations termination is_terminal is_terminated",
    "truncated": "truncations truncation timeouts is_truncated TimeLimit.truncated",
    "done": "dones",
}
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0*$")
ENDED = "(ended)"  # the state after a step that a flag says is the last
UNKNOWN = -2  # as a successor: a state from which nothing is logged


@dataclass(frozen=True)
class Log:
    """The logged steps from states of the estimated model. Each array is by step."""

    steps: Rows  # a successor may be `UNSEEN` or `UNKNOWN`, and the probabilities are not set
    time: np.ndarray | None  # from 0 at each episode's start, if the log shows that
    starts: np.ndarray | None  # (state,) how many episodes begin there, likewise
    _row: np.ndarray  # of `_sheet`
    _sheet: Sheet
    _resting: Sheet | None  # the rows from terminal states, and those with no action
    _unfollowed: np.ndarray  # the rows of `_sheet` whose next state the log does not show
    _reading: Reading

    @classmethod
    def read(cls, source: Path | pd.DataFrame, reading: Reading) -> "Log":
        whole = _sheet(source, reading)
        state, next_state, texts = _states(whole)
        labels = whole.values(texts, *filter(whole.has, ("state", "next_state")))
        is_terminal = _terminal(whole, reading.terminal, texts, labels)
        episodes = read_episodes(whole, state, next_state, is_terminal)
        if (closes := episodes.closes).all():
            raise ValueError("every row is from a terminal state, or has no action")
        sheet = whole.only(~closes)
        state = state[~closes]
        episodes = episodes.without_closing_rows()
        refuse_unknown_flags(sheet, _signal_names(sheet), episodes)
        action, actions = sheet.numbered("action")
        successor, is_end = read_successors(sheet, reading, state, action, episodes, is_terminal)
        is_used = ~hides_its_end(sheet, episodes, successor, is_end)

        is_live = _can_go_on(state[is_used], successor[is_used], is_end)
        if not is_live[state].any():
            raise ValueError(
                "no state is ever logged twice, and no episode ends, so no model can be estimated. "
                "If the episodes end where the log does, pass terminal=True (--terminal-unlogged)."
            )
        kept = np.concatenate([pd.unique(state[is_live[state]]), np.flatnonzero(is_end)])
        number = np.full(len(is_end), UNKNOWN)
        number[kept] = np.arange(len(kept))
        row = np.flatnonzero(is_live[state] & is_used)
        names = [*labels, ENDED]
        steps = Rows(
            pair=number[state[row]] * len(actions) + action[row],
            successor=np.where(successor == UNSEEN, UNSEEN, number[successor])[row],
            chance=np.ones(len(row)),
            states=(Values if isinstance(labels, Values) else list)(names[index] for index in kept),
            actions=sheet.values(actions, "action"),
        )
        time = episodes.step
        starts = None
        if time is not None and len(first := state[(time == 0) & is_live[state]]):
            starts = np.bincount(number[first], minlength=len(kept))
        resting = whole.only(closes) if closes.any() else None
        unfollowed = np.flatnonzero(successor == UNSEEN)
        time = None if time is None else time[row]
        log = cls(steps.compacted(), time, starts, row, sheet, resting, unfollowed, reading)
        return log._within_horizon()

    @property
    def state(self) -> np.ndarray:
        return self.steps.pair // self.steps.shape[1]

    @property
    def is_known(self) -> np.ndarray:
        """Whether the step leads to a state of the model, so that its successor is counted."""
        return self.steps.successor >= 0

    @functools.cached_property
    def is_end(self) -> np.ndarray:
        """By state."""
        return np.bincount(self.state, minlength=self.steps.shape[0]) == 0

    @property
    def ends(self) -> np.ndarray:
        """Whether the step ends its episode."""
        return self.is_known & self.is_end[self.steps.successor.clip(0)]

    @functools.cached_property
    def signal_names(self) -> list[str]:
        return _signal_names(self._sheet)

    def signal(self, name: str) -> np.ndarray:
        """The signal at each step. It raises if the estimated model would give a wrong total."""
        values = self._sheet.numbers(name)
        if self._resting is not None and (earned := self._resting.numbers(name, empty=0)).any():
            problem = "this row is from a terminal state or has no action, so its signals must be 0"
            remedy = "Put the value on the row that leads there"
            raise self._resting.error(int((earned != 0).argmax()), name, f"{problem}. {remedy}.")
        counted = values[self._row]
        dropped = values[self._unfollowed]
        followed = np.delete(values, self._unfollowed)
        is_outlier = (dropped < followed.min()) | (dropped > followed.max())
        if is_outlier.sum() > 1 + len(dropped) // 50:
            raise ValueError(
                f"the last rows of its episodes have a {name!r} that no other row has, and no next "
                "state. If they end their episodes, add a column `terminated`, or pass "
                "terminal=True (--terminal-unlogged)."
            )
        if step := self._step_that_ends_differently:
            raise ValueError(
                "for the same states and actions, the termination probability differs before and "
                f"after step {step}. If a time limit truncates episodes, mark those rows in a "
                "column `truncated`. Otherwise make the step a part of the state."
            )
        if step := self._step_that_differs(counted):
            raise ValueError(
                f"for the same states and actions, {name!r} or the next state differs before and "
                f"after step {step}. So the state is not Markov: make the step a part of it."
            )
        return counted

    def counts(self, chosen: np.ndarray | bool = True) -> np.ndarray:
        """By (state, action), how many of these steps are counted. One must show a successor."""
        states, actions = self.steps.shape
        known, unseen = (
            np.bincount(self.steps.pair[kind & chosen], minlength=states * actions)
            for kind in (self.is_known, self.steps.successor == UNSEEN)
        )
        return np.where(known > 0, known + unseen, 0).reshape(states, actions)

    def model(self, chosen: np.ndarray | bool = True) -> ModelFile:
        """The model estimated from the `chosen` steps, which must cover every non-terminal state.

        If a pair sometimes continues but its next state is never seen, it gets a self-loop.
        """
        used = np.flatnonzero((self.counts(chosen).ravel() > 0)[self.steps.pair] & chosen)
        probability = transition_probabilities(
            self.steps.pair[used], np.ones(len(used)), self.ends[used], ~self.is_known[used]
        )
        counted = used[probability > 0]
        rows = dataclasses.replace(
            self.steps,
            pair=self.steps.pair[counted],
            successor=np.where(self.is_known, self.steps.successor, self.state)[counted],
            chance=probability[probability > 0],
        )
        return ModelFile(
            rows.arguments(self.counts().sum(axis=1) if self.starts is None else self.starts),
            self.signal_names,
            lambda name: rows.signal(self.signal(name)[counted]),
            logged=self.counts(),
            needs_start=self.starts is None,
        )

    def _step_that_changes(self, feature: np.ndarray, used: np.ndarray | slice) -> int | None:
        if self.time is None or (self.time == 0).sum() < 2:
            return None
        return step_that_differs(
            self.steps.pair[used], self.time[used], feature[used].astype(float)
        )

    @functools.cached_property
    def _step_that_ends_differently(self) -> int | None:
        return self._step_that_changes(self.ends, slice(None))

    def _step_that_differs(self, values: np.ndarray) -> int | None:
        """A long-run average weights steps equally. A horizon also depends on early transitions."""
        if self._reading.long_run:
            return None
        step = self._step_that_changes(values, slice(None))
        if step or not self._reading.horizon:
            return step
        visits = np.bincount(self.state, minlength=self.steps.shape[0])
        means = np.bincount(self.state, values, len(visits)) / np.maximum(visits, 1)
        moves = self.is_known & ~self.ends
        return self._step_that_changes(means[self.steps.successor.clip(0)], moves)

    def _within_horizon(self) -> "Log":
        """If steps past the horizon differ, keep them only for states with no earlier steps."""
        horizon = self._reading.horizon
        if not horizon or self.time is None or self.time.max() < horizon:
            return self
        for name in self.signal_names:
            with contextlib.suppress(ValueError):  # a column of text
                values = self._sheet.numbers(name)[self._row]
                if self._step_that_ends_differently or self._step_that_differs(values):
                    is_early = self.time < horizon
                    has_early = self.counts(is_early).sum(axis=1) > 0
                    return self._only(is_early | ~has_early[self.state], self.time)
        return self

    def _only(self, kept: np.ndarray, time: np.ndarray) -> "Log":
        columns = {
            name: getattr(self.steps, name)[kept] for name in ("pair", "successor", "chance")
        }
        steps = dataclasses.replace(self.steps, **columns)
        return dataclasses.replace(self, steps=steps, time=time[kept], _row=self._row[kept])


def _sheet(source: Path | pd.DataFrame, reading: Reading) -> Sheet:
    given = reading.columns or {}
    if not isinstance(given, Mapping):
        raise ValueError("columns must map standard names to the log's, as in {'state': 'miles'}")
    for name in given.keys() - _COLUMNS.keys():
        raise checks.unknown("name in columns:", name, _COLUMNS)
    names = {name: [name, *others.split()] for name, others in _COLUMNS.items()}
    names |= {name: [str(header)] for name, header in given.items()}
    required = list(dict.fromkeys(["state", "action", *given]))
    advice = " Give the log's column names with columns= (--column state=HEADER)."
    sheet = sheet_of(source, names, reading.decimal, required=required, advice=advice)
    if sheet.has("probability"):
        raise ValueError("it has a column of probabilities, so it is a model and not a log")
    return sheet


def _signal_names(sheet: Sheet) -> list[str]:
    return sheet.other_headers(*_COLUMNS.keys() - {"reward"})


def _states(sheet: Sheet) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The numbers of each row's state and next state, and the states' texts."""
    state, texts = sheet.numbered("state")
    next_texts = sheet.texts("next_state") if sheet.has("next_state") else np.array([], object)
    next_state, more = pd.factorize(np.where(next_texts == "", None, next_texts))  # type: ignore[call-overload]
    # pandas writes 1.0 for 1 in a column that has a gap, as a shifted one has.
    every = np.array([*texts, *more], object)
    number = pd.factorize(np.array([_WHOLE_NUMBER.sub(r"\1", text) for text in every], object))[0]
    next_state = np.append(number[len(texts) :], [UNSEEN])[next_state]
    distinct = every[np.unique(number, return_index=True)[1]]
    return number[state], (next_state if sheet.has("next_state") else None), distinct


def _terminal(sheet: Sheet, given: object, texts: np.ndarray, labels: Values) -> np.ndarray:
    """By state, whether the user declared it terminal. A rare one may not be in the log."""
    if callable(given):
        return np.array([bool(given(label)) for label in labels])
    named = set() if isinstance(given, bool) else set(sheet.texts_of(given))
    return np.array([bool({text, _WHOLE_NUMBER.sub(r"\1", text)} & named) for text in texts])


def _can_go_on(state: np.ndarray, successor: np.ndarray, is_end: np.ndarray) -> np.ndarray:
    """By state, whether logged steps lead from it to a terminal state or a cycle."""
    is_seen = successor != UNSEEN
    source, target = state[is_seen], successor[is_seen]
    graph = scipy.sparse.csr_array((np.ones(len(source)), (source, target)), (len(is_end),) * 2)
    component = strong_components(graph)
    is_on_a_loop = np.zeros_like(is_end)
    is_on_a_loop[source[component[source] == component[target]]] = True
    return reaching(graph, is_end | is_on_a_loop)
