"""What follows each logged step: termination, a next state, or an unobserved outcome.

Whether a step is used must not depend on its outcome. A step at which the log is truncated may
show that the episode did not end, without showing its successor. It then counts in the termination
probability, and the successors are estimated from the steps that show one.
"""

import numpy as np

from rescrl_jax.io.building import Reading
from rescrl_jax.io.log_episodes import UNSEEN, LoggedEpisodes, only_cut_off
from rescrl_jax.io.sheet import Sheet

# Next states count as resets if this fraction look like one. The last reset starts no episode.
_RESET_SHARE = 0.9
_ENOUGH_RESETS = 5  # to rule out a coincidence, where no flag marks them


def read_successors(
    sheet: Sheet,
    reading: Reading,
    state: np.ndarray,
    action: np.ndarray,
    episodes: LoggedEpisodes,
    is_terminal: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's next state, and by state whether it is terminal. `ENDED` is appended."""
    ended = len(is_terminal)
    has_rows = np.bincount(state, minlength=ended + 1) > 0
    is_end = np.append(is_terminal, False)
    _refuse_reset_rows(state, episodes)
    episodes = _cut_at_the_horizon(reading.horizon, state, episodes, has_rows)
    is_reset = _is_reset(sheet, state, action, episodes, has_rows, is_end)
    successor = np.where(is_reset, UNSEEN, episodes.next_state)
    is_seen = successor != UNSEEN
    if reading.terminal is True:
        is_end[successor[is_seen & ~has_rows[successor] & ~episodes.is_cut]] = True
        stops = episodes.is_end | (~is_seen & episodes.is_last & ~episodes.is_cut)
        episodes = episodes._replace(next_state=successor, is_end=stops)
        episodes = _cut_at_the_horizon(reading.horizon, state, episodes, has_rows)
    is_open = episodes.is_cut & ~episodes.is_end & ~(has_rows | is_end)[successor]
    is_flagged = episodes.is_end | _is_past_all_states(reading, state, episodes.step, is_open)

    # A state stays a named terminal state if every transition into it terminates.
    is_passed = np.bincount(successor[is_seen & ~is_flagged], minlength=ended + 1) > 0
    is_end[successor[is_flagged & is_seen & ~(has_rows | is_passed)[successor]]] = True
    successor = np.where(is_flagged & ~(is_seen & is_end[successor]), ended, successor)
    is_end[ended] = (successor == ended).any()

    is_unlogged = (successor != UNSEEN) & ~(has_rows | is_end)[successor]
    is_unclear = is_unlogged & ~only_cut_off(episodes, is_unlogged)
    if is_unclear.any() and not reading.drop_unlogged:
        row = int(is_unclear.argmax())
        has_column = sheet.has("next_state")
        such = f"such as {sheet.texts('next_state')[row]!r}" if has_column else "as after this row"
        raise ValueError(
            f"{is_unclear.sum():,} steps lead to states with no logged steps, {such} "
            f"({sheet.unit} {sheet.line(row)}). If episodes end there, name them with terminal= "
            "(--terminal), or all with terminal=True (--terminal-unlogged). If what follows is "
            "unknown, pass drop_unlogged=True (--drop-unlogged)."
        )
    return successor, is_end


def hides_its_end(
    sheet: Sheet, episodes: LoggedEpisodes, successor: np.ndarray, is_end: np.ndarray
) -> np.ndarray:
    """By row, whether a termination there would be hidden, so the row is no evidence about one.

    Some loggers mark a termination at the time limit as a truncation, and others as a termination.
    Only a log that has such a termination shows which.
    """
    ends = (successor != UNSEEN) & is_end[successor]
    if not ends.any():
        return ends
    step = episodes.step
    at_limit = np.zeros_like(ends) if step is None else step == step.max()
    is_shown = (ends & at_limit).any()
    if sheet.has("terminated") or sheet.has("done") or sheet.has("truncated"):
        return episodes.may_have_ended & at_limit & ~is_shown
    return (successor == UNSEEN) & episodes.is_last & ~(at_limit & is_shown)


def transition_probabilities(
    pair: np.ndarray, weights: np.ndarray, ends: np.ndarray, is_missing: np.ndarray
) -> np.ndarray:
    """By step. One with no successor passes its weight to the pair's other non-terminating steps.

    If the pair has no such step, it keeps its weight, and the caller must give it a successor.
    """
    if is_missing.any():
        is_shown = ~ends & ~is_missing
        shown, missing = (
            np.bincount(pair, weights * kind)[pair] for kind in (is_shown, is_missing)
        )
        is_shared = ~ends & (shown > 0)
        shares = np.divide(weights * is_shown, shown, out=np.zeros(len(pair)), where=is_shared)
        weights = np.where(is_shared, shares * (shown + missing), weights)
    return weights / np.bincount(pair, weights)[pair]


def _cut_at_the_horizon(
    horizon: int | None, state: np.ndarray, episodes: LoggedEpisodes, has_rows: np.ndarray
) -> LoggedEpisodes:
    """If episodes end only at or after the horizon, treat those ends as truncations."""
    step, is_end, next_state = episodes.step, episodes.is_end, episodes.next_state
    if not horizon or step is None or (step[is_end] < horizon - 1).any():
        return episodes
    goes_on_elsewhere = np.bincount(state[~is_end], minlength=len(has_rows)) > 0
    is_cut = is_end & np.where(next_state == UNSEEN, goes_on_elsewhere[state], has_rows[next_state])
    return episodes._replace(is_end=is_end & ~is_cut, is_cut=episodes.is_cut | is_cut)


def _is_past_all_states(
    reading: Reading, state: np.ndarray, step: np.ndarray | None, is_open: np.ndarray
) -> np.ndarray:
    """By row, the steps truncated at a time limit, if the states there occur at no earlier step.

    The state then includes the time, and nothing is known past the limit. `is_open` marks the rows
    that were truncated with no logged successor.
    """
    none = np.zeros_like(is_open)
    if step is None:
        return none
    at_limit = step == step.max()
    if (is_open & at_limit).sum() < 2 or np.isin(state[at_limit], state[~at_limit]).any():
        return none
    length = int(step.max()) + 1
    if reading.horizon and reading.horizon <= length:
        return is_open & at_limit
    if reading.drop_unlogged or 2 * (is_open & at_limit).sum() < at_limit.sum():
        return none
    raise ValueError(
        f"its episodes are truncated after {length} steps, in states seen at no earlier step, "
        f"so it does not show what follows. Give a horizon of at most {length}. If episodes end "
        "there, mark those rows as terminated and not truncated. If their next states are true "
        "successors and not resets, leave out the flags."
    )


def _is_reset(
    sheet: Sheet,
    state: np.ndarray,
    action: np.ndarray,
    episodes: LoggedEpisodes,
    has_rows: np.ndarray,
    is_terminal: np.ndarray,
) -> np.ndarray:
    """By row, whether its next state may be the initial state of an auto-resetting environment.

    One decision covers all truncated rows, so a false alarm only loses their successors.
    """
    next_state, step = episodes.next_state, episodes.step
    is_marked = episodes.is_cut & (sheet.has("truncated") or sheet.has("done"))
    is_numbered = sheet.has("episode") or sheet.has("step")
    rows = is_marked | (episodes.is_last & is_numbered & has_rows[next_state])
    rows &= ~episodes.is_end & (next_state != UNSEEN) & ~is_terminal[next_state]
    followed = rows & (episodes.next_start != UNSEEN)
    if not sheet.has("next_state") or not followed.any():
        return np.zeros_like(rows)
    starts_next = (next_state == episodes.next_start)[followed].mean() >= _RESET_SHARE
    if not (is_marked & followed).any():
        return rows & (starts_next and _is_time_limit(followed, state, action, episodes))
    if episodes.is_last.all():  # every row is then a start
        return rows & starts_next
    if step is None:  # the starts are unknown, so a reset cannot be ruled out
        return rows & is_marked
    are_starts = np.isin(next_state[followed], state[step == 0]).mean() >= _RESET_SHARE
    return rows & (starts_next or are_starts)


def _is_time_limit(
    rows: np.ndarray, state: np.ndarray, action: np.ndarray, episodes: LoggedEpisodes
) -> bool:
    """Whether these last rows come at a fixed step, from pairs that continue at other steps.

    If not, each episode may be a cycle that ends in a true return to the start, as by a repair.
    """
    if episodes.step is None or rows.sum() < _ENOUGH_RESETS:
        return False
    pair = state * (action.max() + 1) + action
    at_limit = episodes.step[rows] == episodes.step.max()
    goes_on_elsewhere = np.isin(pair[rows], pair[~episodes.is_last]).any()
    return bool(at_limit.mean() >= _RESET_SHARE and goes_on_elsewhere)


def _refuse_reset_rows(state: np.ndarray, episodes: LoggedEpisodes) -> None:
    """Gymnasium's vector environments spend a step on each reset."""
    if episodes.step is None:
        return
    stops = (episodes.is_end | episodes.is_cut) & (episodes.next_start != UNSEEN)
    first, later = np.split(np.flatnonzero(episodes.step == 0), [1])
    if (
        min(stops.sum(), len(later)) >= _ENOUGH_RESETS
        and (episodes.next_state == episodes.next_start)[stops].all()
        and (episodes.next_state[later] == state[first]).all()
        and (state[later] != state[first]).any()
    ):
        raise ValueError(
            "the row after each episode's last leads from its final state to the start, so it "
            "records a reset and not a step, as Gymnasium's vector environments do. Drop those "
            "rows."
        )
