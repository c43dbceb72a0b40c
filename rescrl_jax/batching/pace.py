"""How many steps to ask of one call of `advance`."""

import math

_SECONDS = 0.25  # for a call, so that progress and Ctrl-C are prompt
_MOST_SECONDS = 2.0
_MOST_GROWTH = 16  # in steps, from one call to the next
_FIXED_COSTS = 8  # in a call, so that most of it goes to steps


class Pace:
    """It is learnt as the program runs."""

    def __init__(self) -> None:
        self.steps = 1
        self._quickest = math.inf  # call, which bounds what a call costs besides its steps

    def note(self, steps: int, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        wanted = max(_SECONDS, min(_FIXED_COSTS * self._quickest, _MOST_SECONDS))
        # A call that was cut short by a record or by the end says only whether it was too long.
        if seconds > wanted or steps >= self.steps:
            self.steps = max(1, int(steps * min(_MOST_GROWTH, wanted / seconds)))
