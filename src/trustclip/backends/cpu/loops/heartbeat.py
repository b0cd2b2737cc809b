"""Lets Python answer signals during a long compiled loop."""

import time

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task

_SECONDS_BETWEEN_BEATS = 0.01
# This bounds the delay when turns suddenly become slow.
_MOST_TURNS_BETWEEN_BEATS = 1024


class Heartbeat(Bundle):
    """Python runs its signal handlers on entering any function, so `tick` enters one now and then.

    What a handler raises, such as KeyboardInterrupt, comes out of the loop that called `tick`.
    """

    turns_left: int
    beat: Task

    def __init__(self) -> None:
        self.turns_left = self._period = 1
        self.beat, self._last = self._plan_next_beat, time.monotonic()

    @compiled
    def tick(self) -> None:
        self.turns_left -= 1
        if self.turns_left <= 0:
            self.beat()

    def _plan_next_beat(self) -> None:
        previous, self._last = self._last, time.monotonic()
        growth = min(2.0, _SECONDS_BETWEEN_BEATS / (self._last - previous + 1e-9))
        self._period = min(int(self._period * growth) + 1, _MOST_TURNS_BETWEEN_BEATS)
        self.turns_left = self._period
