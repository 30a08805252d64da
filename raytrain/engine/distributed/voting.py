"""Lets the ranks agree on what depends on a clock or a signal, without a collective of its own."""

from collections.abc import Callable

from raytrain.engine.distributed.group import Group


class Ballot:
    """Adds some questions to each exchange of flags that an update makes anyway, and keeps the latest answers."""

    def __init__(self, group: Group, ask: Callable[[], tuple[bool, ...]]) -> None:
        self.answers: list[bool] = []
        """For each question, whether any rank has said yes."""
        self._group = group
        self._ask = ask

    def any(self, *flags: bool) -> list[bool]:
        """Does what `Group.any` does."""
        joined = self._group.any(*flags, *self._ask())
        self.answers = joined[len(flags) :]
        return joined[: len(flags)]
