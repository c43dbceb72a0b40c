"""Enumerating a model's reachable states by calling the user's transition function."""

import contextlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rescrl_jax.aliases import Label
from rescrl_jax.model.checks import BELOW_ZERO
from rescrl_jax.model.labels import parts_of
from rescrl_jax.model.memory import require_problem_fits

_BATCH = 1024  # outcomes, which become arrays while they are still in the cache
_OUTCOME = "each outcome must be (probability, next state, dict of signals), with a hashable state"

# From a state and an action, each (probability, next state, signals).
OutcomeFunction = Callable[[Any, Any], Iterable[tuple[float, Label, Mapping[str, float]]] | None]


class Numbering(dict):
    """A dict that assigns the next index to each new label."""

    def __init__(self) -> None:
        self.labels: list[Label] = []

    def __missing__(self, label: Label) -> int:
        number = self[label] = len(self)
        self.labels.append(label)
        return number


class Exploration:
    """Breadth first. The *pairs* are the (state, action) that have outcomes, in visit order."""

    def __init__(self, starts: Iterable[Label], max_states: int, tick: Callable[..., None]) -> None:
        self.states, self.actions = Numbering(), Numbering()
        self._max_states = max_states
        self._tick = tick
        self.starts = [self.states[start] for start in starts]
        self.owner: list[int] = []  # by pair, its state
        self.action: list[int] = []
        self.ends: list[int] = []  # where its rows end
        self.names: dict[frozenset[Any], int] = {}  # signals given together, and their first row
        self._columns: dict[Any, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._moves: list[tuple[np.ndarray, np.ndarray]] = []
        self.rows = 0

    def run(
        self, outcomes: OutcomeFunction, actions_of: Callable[[Label], Iterable[Label]]
    ) -> None:
        states, actions = self.states, self.actions
        chances: list[float] = []
        successors: list[int] = []
        signals: list[dict[str, float]] = []
        for number, state in enumerate(states.labels):  # which grows meanwhile
            for action in actions_of(state):
                is_available = False
                try:
                    for chance, successor, earned in outcomes(state, action) or ():
                        is_available = True
                        if chance:  # or else the state it names may not exist
                            chances.append(chance)
                            successors.append(states[successor])
                            signals.append({**earned})  # the user may mutate it later
                    if is_available:
                        self.owner.append(number)
                        self.action.append(actions[action])
                        self.ends.append(self.rows + len(chances))
                except Exception as error:
                    raise mistake(error, f"state {state!r}, action {action!r}", _OUTCOME) from error
            if len(chances) >= _BATCH:
                self._store(chances, successors, signals)
        self._store(chances, successors, signals)

    def place(self, pair: int | np.integer) -> str:
        state = self.states.labels[self.owner[pair]]
        action = self.actions.labels[self.action[pair]]
        return f"state {state!r}, action {action!r}"

    def place_of_row(self, row: int | np.integer) -> str:
        return self.place(np.searchsorted(self.ends, row, side="right"))

    def moves(self) -> tuple[np.ndarray, ...]:
        """By row, the probability and the successor."""
        return tuple(map(np.concatenate, zip(*self._moves, strict=True)))

    def column(self, name: str) -> np.ndarray:
        values = np.zeros(self.rows)
        for first, batch in self._columns.get(name, ()):
            values[first : first + len(batch)] = batch
        return values

    def _store(
        self, chances: list[float], successors: list[int], signals: list[dict[str, float]]
    ) -> None:
        """Check a batch of outcomes, move it into arrays, and empty the lists."""
        first = self.rows
        numbers = finite(
            chances, "a probability or rate", lambda row: self.place_of_row(first + row)
        )
        if (numbers < -BELOW_ZERO).any():
            where = self.place_of_row(first + numbers.argmin())
            raise ValueError(
                f"{where}: a probability or rate is {numbers.min():g}, which is negative"
            )
        targets = np.frombuffer(struct.pack(f"{len(numbers)}q", *successors), np.int64)
        self._moves.append((numbers.clip(0), targets))
        names = set().union(*signals)
        for name in names:
            given = list(map(dict.get, signals, itertools.repeat(name), itertools.repeat(0.0)))
            batch = finite(
                given, f"the signal {name!r}", lambda row: self.place_of_row(first + row)
            )
            self._columns[name].append((first, batch))
        if frozenset(names) not in self.names:
            for row, given_together in enumerate(map(frozenset, signals), first):
                self.names.setdefault(given_together, row)
        self.rows += len(chances)
        for stored in (chances, successors, signals):
            stored.clear()
        if len(self.states) > self._max_states:
            raise ValueError(
                f"the model has more than {self._max_states:,} states, and is still growing. "
                f"{_growth(self.states.labels)} Cap it in your function, or raise max_states."
            )
        if len(self._moves) % 32 == 0:
            actions_per_state = len(self.owner) // len(self.states)
            require_problem_fits(len(self.states), actions_per_state, self.rows, 0)
        self._tick(lambda: f"{len(self.states):,} states and {self.rows:,} transitions")


def mistake(error: Exception, place: str, rule: str) -> ValueError:
    """Wrap an error raised by the user's code, or caused by a result that does not obey `rule`."""
    # A traceback of one frame means that the error arose in our loop, and not in their function.
    is_theirs = error.__traceback__ and error.__traceback__.tb_next
    cause = f"your function raised {type(error).__name__}" if is_theirs else rule
    return ValueError(f"{place}: {cause}: {error}")


@contextlib.contextmanager
def asking(place: str, rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{place}: {rule}: {type(error).__name__}: {error}") from error


def finite(given: list[Any], what: str, place: Callable[[int], str]) -> np.ndarray:
    """These as floats. `place(position)` says where a bad one came from."""

    def read(values: list[Any]) -> np.ndarray | None:
        with contextlib.suppress(struct.error, OverflowError):
            numbers = np.frombuffer(struct.pack(f"{len(values)}d", *values))
            return numbers if np.isfinite(numbers).all() else None
        return None

    if (numbers := read(given)) is None:
        row = next(row for row, value in enumerate(given) if read([value]) is None)
        raise ValueError(f"{place(row)}: {what} is {given[row]!r}, but must be a finite number")
    return numbers


def _growth(labels: list[Label]) -> str:
    """Describe the state component that has recently taken the most new values."""

    def values(labels: list[Label]) -> dict[str, set[Any]]:
        found = defaultdict(set)
        for label in labels:
            for name, value in (parts_of(label, "state") or {"the state": label}).items():
                if not parts_of(value, name):
                    found[name].add(value)
        return found

    stride = 1 + len(labels) // 10**5
    early = values(labels[: len(labels) // 2 : stride])
    late = values(labels[-5000:])
    name = max(late, key=lambda name: len(late[name] - early[name]) / len(late[name]))
    newest_first = (parts_of(label, "state").get(name) for label in labels[::-1])
    newest = next(filter(None, newest_first), labels[-1])
    return f"The growing component is {name}, which has reached {newest!r:.80}."
