"""An even sample of a stream whose length is not known."""

from typing import Any


class Thinned:
    """Keeps every `stride`-th item, and doubles the stride whenever that would be over `most`."""

    def __init__(self, most: int) -> None:
        self.kept: list[Any] = []
        self.stride, self._most, self._offered = 1, most, 0

    @property
    def wants_next(self) -> bool:
        return self._offered % self.stride == 0

    def offer(self, item: Any) -> None:
        if self.wants_next:
            self.kept.append(item)
        if len(self.kept) > self._most:
            self.kept, self.stride = self.kept[::2], 2 * self.stride
        self._offered += 1
