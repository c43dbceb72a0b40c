"""The order of a log's rows, and where its episodes start and end."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from rescrl_jax.io.sheet import Sheet
from rescrl_jax.parsing import column_key

UNSEEN = -1  # as a next state
# Rows are in order if, for this fraction of transitions, the next row starts in the next state.
_IN_ORDER = 0.8
# Matched against a header without its case, spaces and underscores.
_FLAG_NAME = re.compile(
    r".*(trunc|timelimit|terminat).*|(.*[./])?(is|was|has|not|next|ep|episode|env|game)?"
    r"(timed?out|terminal|term|done|end|ended|last|final|finished|over|reset|cut|cutoff|censored"
    r"|mask)s?(flag|float|mask|step|ofepisode)?"
)


class LoggedEpisodes(NamedTuple):
    """Each array is by row of the sheet."""

    next_state: np.ndarray  # from its column, or else from the episode's next row
    is_end: np.ndarray  # a flag says that the step ends its episode
    is_cut: np.ndarray  # a flag says that the episode is truncated there, not terminated
    may_have_ended: np.ndarray  # it is truncated, and no other flag would show an end there
    is_last: np.ndarray  # no row of its episode follows
    next_start: np.ndarray  # the state of the next row, if that starts an episode
    step: np.ndarray | None  # from 0 at its episode's start, if the log shows that
    closes: np.ndarray  # it only closes its episode, as it has no action or a terminal state

    def without_closing_rows(self) -> "LoggedEpisodes":
        kept = (column if column is None else column[~self.closes] for column in self)
        return LoggedEpisodes(*kept)  # type: ignore[arg-type]


def read_episodes(
    sheet: Sheet, state: np.ndarray, next_state: np.ndarray | None, is_terminal: np.ndarray
) -> LoggedEpisodes:
    """States are numbers, and `is_terminal` is by state."""
    has_action = sheet.texts("action") != ""
    is_end, is_cut, may_have_ended = _flags(sheet, has_action)
    has_episodes = sheet.has("episode")
    episode = _episodes(sheet, has_action) if has_episodes else np.zeros_like(state)
    time = _times(sheet, has_action)
    is_sortable = time is not None and not pd.DataFrame({0: episode, 1: time}).duplicated().any()
    if time is not None and is_sortable:
        order = np.lexsort((time, episode))
    else:
        order = np.argsort(episode, kind="stable")

    # For each row in that order but the last: whether the row after it is of the same episode.
    row, after = order[:-1], order[1:]
    stops = is_end | is_cut
    is_closed = stops[row] & ~has_action[after]  # by a row that gives the final state
    stops[row[is_closed]], stops[after[is_closed]] = False, True
    goes_on = (episode[row] == episode[after]) & ~(stops | is_terminal[state])[row]
    if time is not None:
        goes_on &= time[after] > time[row]
    if next_state is None:
        next_state = np.full(len(state), UNSEEN)
        is_adjacent = goes_on & _has_no_gap(time, row, after, goes_on)
        next_state[row[is_adjacent]] = state[after[is_adjacent]]
        is_in_order = time is None or _comes_in_runs(time, goes_on)
        if not is_in_order:
            raise ValueError("it has no next_state, and the order of its rows does not give one")
    else:
        goes_on &= ~is_terminal[next_state[row]] | (next_state[row] == UNSEEN)
        follows = (next_state[row] == state[after]) | (next_state[row] == UNSEEN)
        has_rows = np.bincount(state, minlength=len(is_terminal)) > 0
        is_move = goes_on & (next_state[row] != state[row]) & has_rows[next_state[row]]
        is_in_order = (is_sortable and has_episodes) or (
            follows[is_move].sum() >= _IN_ORDER * is_move.sum()
        )
        if not has_episodes and time is None:
            goes_on &= follows

    is_last = np.ones(len(state), bool)
    is_last[row] = ~goes_on
    closes = is_terminal[state] | (is_last & ~has_action)
    next_start = np.full(len(state), UNSEEN)
    next_start[row] = np.where(goes_on | closes[after], UNSEEN, state[after])
    for flags in (
        is_last,
        is_end,
        is_cut,
        may_have_ended,
    ):  # copy a closing row's to the one before
        flags[row] |= goes_on & closes[after] & flags[after]
    if sheet.has("terminated") or sheet.has("done"):
        is_cut |= is_last & ~is_end & is_in_order
    steps = _steps(order, goes_on, time, is_in_order)
    return LoggedEpisodes(
        next_state, is_end, is_cut, may_have_ended, is_last, next_start, steps, closes
    )


def refuse_unknown_flags(sheet: Sheet, headers: list[str], episodes: LoggedEpisodes) -> None:
    """Reject a column that looks like a termination or truncation flag, rather than a signal."""
    if sheet.has("truncated") and (sheet.has("terminated") or sheet.has("done")):
        return
    is_numbered = sheet.has("episode") or sheet.has("step")
    for header in headers:
        if not _FLAG_NAME.fullmatch(column_key(header)):
            continue
        try:
            values = sheet.numbers(header, empty=0)
        except ValueError:  # a column of text
            continue
        marks = values == 1, values == 0
        is_redundant = any(np.array_equal(mark, episodes.is_end) for mark in marks)
        if set(np.unique(values)) != {0, 1} or is_redundant:
            continue
        if not is_numbered or any(episodes.is_last[mark].all() for mark in marks):
            raise ValueError(
                f"the column {header!r} looks like a flag for the last step of an episode. Say "
                f"which, as in columns={{'truncated': {header!r}}} (--column truncated=HEADER), or "
                "likewise 'terminated' or 'done'. If it is a signal, rename it."
            )


def _flags(sheet: Sheet, has_action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By row: `is_end`, `is_cut` and `may_have_ended`."""
    terminated, truncated, done = (
        _flag(sheet, name, has_action) for name in ("terminated", "truncated", "done")
    )
    # Gymnasium sets both where an episode truly ends at its time limit. But a `terminated` that
    # is set at every truncation is only `done` by another name.
    is_independent = sheet.has("terminated") and (truncated & ~terminated).any()
    is_end = (terminated if sheet.has("terminated") else done) & ~truncated
    is_end |= terminated & is_independent
    return is_end, (truncated | done) & ~is_end, truncated & (not is_independent)


def _numbers(sheet: Sheet, name: str, has_action: np.ndarray, empty: float) -> np.ndarray:
    """Only a row with no action may leave its cell empty."""
    required = sheet.only(has_action).numbers(name)
    return required if has_action.all() else sheet.numbers(name, empty=empty)


def _episodes(sheet: Sheet, has_action: np.ndarray) -> np.ndarray:
    """A row with no action and no episode belongs to that of the row above."""
    is_given = has_action | (sheet.texts("episode") != "")
    numbers = pd.factorize(sheet.only(is_given).labels("episode"))[0]
    return np.append(-1, numbers)[is_given.cumsum()]


def _flag(sheet: Sheet, name: str, has_action: np.ndarray) -> np.ndarray:
    if not sheet.has(name):
        return np.zeros(len(sheet), bool)
    values = _numbers(sheet, name, has_action, empty=0)
    if (is_wrong := (values != 0) & (values != 1)).any():
        row = int(is_wrong.argmax())
        problem = f"{values[row]:g} is not a boolean, but this column is read as {name!r}"
        raise sheet.error(row, name, f"{problem}. Write True or False, or rename the column.")
    return values == 1


def _times(sheet: Sheet, has_action: np.ndarray) -> np.ndarray | None:
    """A column that is only called `t` may be something else, so it must hold whole numbers."""
    if not sheet.has("step"):
        return None
    times = _numbers(sheet, "step", has_action, empty=0)
    if not has_action.all():  # a closing row with no number follows the row above
        times = np.where(sheet.texts("step") == "", np.roll(times, 1) + 1, times)
    if (is_fraction := times != np.round(times)).any():
        row = int(is_fraction.argmax())
        raise sheet.error(row, "step", f"{times[row]:g} is not a step number. Rename the column.")
    return times


def _has_no_gap(
    time: np.ndarray | None, row: np.ndarray, after: np.ndarray, goes_on: np.ndarray
) -> np.ndarray | bool:
    """Whether no row is missing between the two."""
    if time is None or not goes_on.any():
        return True
    intervals = time[after] - time[row]
    return intervals == intervals[goes_on].min()


def _comes_in_runs(time: np.ndarray, goes_on: np.ndarray) -> bool:
    """Whether the episodes that were found are about as many as those that start."""
    return bool((~goes_on).sum() < 2 * (time == time.min()).sum())


def _steps(
    order: np.ndarray, goes_on: np.ndarray, time: np.ndarray | None, is_in_order: bool
) -> np.ndarray | None:
    if not is_in_order:
        return None if time is None else np.unique(time, return_inverse=True)[1]
    position = np.arange(len(order))
    episode_start = np.maximum.accumulate(np.where(np.append(False, goes_on), 0, position))
    steps = np.empty_like(position)
    steps[order] = position - episode_start
    return steps


def only_cut_off(episodes: LoggedEpisodes, is_unlogged: np.ndarray) -> np.ndarray:
    """Of the rows that lead to a state with no rows, those that are truncations.

    With no flags, most episodes must stop in logged states, and this one must stop as they do: at
    their time limit or, if they have none, in a state that no other episode has entered.
    """
    if episodes.step is None or not is_unlogged.any():
        return is_unlogged & episodes.is_cut
    step = episodes.step
    is_final = episodes.is_last & ~episodes.is_end
    ordinary = step[is_final & ~is_unlogged]
    successor = np.where(is_unlogged, episodes.next_state, 0)
    entries = np.bincount(successor, weights=is_unlogged)[successor]
    if is_final.sum() == 1:
        stops_likewise = entries == 1
    elif 2 * len(ordinary) < is_final.sum():
        stops_likewise = np.zeros_like(is_final)
    elif 2 * (ordinary == ordinary.max()).sum() > len(ordinary):
        stops_likewise = (step == ordinary.max()) & (entries <= 2)
    else:
        stops_likewise = entries == 1
    return is_unlogged & (episodes.is_cut | (is_final & stops_likewise))
