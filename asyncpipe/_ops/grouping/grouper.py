"""What tells one grouping operator from another: a plain object that sorts elements into groups."""

from collections.abc import Iterable
from typing import Any

from asyncpipe._checkpoint.marks import Mark


class Group:
    __slots__ = ("members", "origin", "positions", "total")

    def __init__(self, origin: Mark) -> None:
        self.origin = origin  # the input's mark, from before the first member
        self.members: list[Any] = []
        self.positions: list[int] = []
        self.total: Any = 0  # of the members' sizes, where they have any

    def append(self, position: int, member: Any, size: Any) -> None:
        self.members.append(member)
        self.positions.append(position)
        self.total += size


class Grouper:
    """It never sees a failure. Given only the elements that it holds, a new one must come to hold them the same way."""

    splits = False  # whether one element can complete several groups

    def __init__(self) -> None:
        self.groups: dict[Any, Group] = {}  # the open ones, oldest first
        self.origin = Mark(0)  # for new groups; the stage keeps it
        self.offset = 0  # how much of the oldest element is in groups that were given; a state keeps it

    def measure(self, element: Any) -> Any:
        """Stands in for the user's function, where the operator has none."""
        raise NotImplementedError

    def vet(self, answer: Any) -> Any:
        """The function's result in plain form. Raising fails the element."""
        return answer

    def add(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        """Take an element, and give the members of each group that this completes."""
        raise NotImplementedError

    def add_again(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        """Take the part of an element that was held when the state was saved."""
        return self.add(position, element, answer)

    def flush(self) -> list[list[Any]]:
        """What is left when the input has ended."""
        return [self.finish(key) for key in list(self.groups)]

    def begin(self, key: Any) -> Group:
        self.groups[key] = group = Group(self.origin)
        return group

    def finish(self, key: Any) -> list[Any]:
        return self.groups.pop(key).members
