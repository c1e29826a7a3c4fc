"""The open groups of a grouping operator, and the base of the rules that fill them."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from asyncpipe._checkpoint.marks import Mark


class Group:
    """One open group. It belongs to its `Grouper`, on the loop."""

    __slots__ = ("input_mark", "members", "opened_at", "positions", "total")

    def __init__(self, input_mark: Mark, opened_at: float) -> None:
        self.opened_at = opened_at
        self.input_mark = input_mark  # From the position of the first member that is not sealed, or an earlier one.
        self.members: list[Any] = []
        self.positions: list[int] = []  # Of the members, in the input.
        self.total: Any = 0  # The sum of the members' sizes.

    def append(self, position: int, member: Any, size: Any) -> None:
        self.members.append(member)
        self.positions.append(position)
        self.total += size


class Grouper:
    """The open groups of one stage, and the rule that fills them. It is used on the loop, and never sees a failure.

    A state says only which elements are held, and has the `summary`. So a new grouper that is given just those, in
    order, must come to hold them in the same way, and must not complete a group.
    """

    splits_elements = False  # Whether one element can go into several groups.

    def __init__(self) -> None:
        self.groups: dict[Any, Group] = {}  # The open ones by their keys, oldest first.
        self.offset = 0  # For a rule that needs it in a state: how much of the oldest element is in earlier groups.
        self.clock: Callable[[], float] = float  # A stage with a timeout sets one.
        self._input_mark = Mark(0)

    # The rule.

    def validate(self, answer: Any) -> Any:
        """The answer in plain form. Raising fails its element."""
        return answer

    def add(self, position: int, element: Any, answer: Any, /) -> Iterable[list[Any]]:
        """Take an element, and give the members of each group that this completes."""
        raise NotImplementedError

    def add_again(self, position: int, element: Any, answer: Any, /) -> Iterable[list[Any]]:
        """Like `add`, for the part of an element that was held when the state was saved."""
        return self.add(position, element, answer)

    def members_as_inputs(self, key: Any, start: int) -> list[tuple[Any, Any]] | None:
        """For each member of a group from index `start` on, an element and an answer that `add_again` would take.

        The answers are needed since the function may have changed its element. None means that the rule keeps none.
        """
        return None

    def flush(self) -> list[list[Any]]:
        """The members of each group that is left when the input has ended."""
        return [self.finish_group(key) for key in list(self.groups)]

    def flush_early(self) -> list[list[Any]]:
        """The same for a drain, which drops nothing."""
        return self.flush()

    # For a rule in which the first element that is added decides what `validate` accepts.

    @property
    def is_settled(self) -> bool:
        """Until this is true, the stage reads one element at a time, and takes no snapshot."""
        return True

    def summary(self) -> Any:
        """What a state must keep of that decision, if anything. It fits the node's `summary_schema`."""
        return None

    def restore_summary(self, summary: Any) -> None:
        """Settle as the grouper had that gave `summary`."""

    # For the rule.

    def open_group(self, key: Any) -> Group:
        group = Group(self._input_mark, self.clock())
        self.groups[key] = group
        return group

    def finish_group(self, key: Any) -> list[Any]:
        return self.groups.pop(key).members

    # For the stage.

    def begin_run(self, input_mark: Mark) -> None:
        """The next elements come from `input_mark` on."""
        self._input_mark = input_mark

    def begin_restore(self, input_mark: Mark, offset: int) -> None:
        """The elements that were held are about to be added again."""
        self._input_mark = input_mark
        self.offset = offset

    def held_positions(self) -> list[int]:
        """The input positions of all the members of open groups, in rising order."""
        return sorted(itertools.chain.from_iterable(group.positions for group in self.groups.values()))

    def close(self) -> None:
        self.groups = {}
