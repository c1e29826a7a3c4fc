"""`Operator`: what `Dataset.transform` needs of a user's object. `transform.py` runs it."""

from abc import abstractmethod
from collections.abc import AsyncIterable, Awaitable, Iterable
from typing import Protocol, TypeVar

T_contra = TypeVar("T_contra", contravariant=True)
U_co = TypeVar("U_co", covariant=True)


class Operator(Protocol[T_contra, U_co]):
    """An operator of your own, for `Dataset.transform`. Any class with these methods will do.

    Each pass makes its own object, and calls it on the pipeline's loop, one call at a time. Only `process` is required.

    - `flush()` is called at the end of the input and by a drain, and gives outputs as `process` does.
    - `state_dict()` returns all that the object remembers between two calls, and `load_state_dict(state)` puts that
      into a new one. Without the two, a restore runs the operator again from the start.

    >>> class Pairs(ap.Operator):
    ...     waiting = ()
    ...     def process(self, element):
    ...         self.waiting += (element,)
    ...         return self.flush() if len(self.waiting) == 2 else []
    ...     def flush(self):
    ...         pair, self.waiting = self.waiting, ()
    ...         return [pair] if pair else []
    ...     def state_dict(self): return {"waiting": self.waiting}
    ...     def load_state_dict(self, state): self.waiting = state["waiting"]
    >>> list(ap.range(5).transform(Pairs))
    [(0, 1), (2, 3), (4,)]
    """

    @abstractmethod
    def process(
        self, element: T_contra, /
    ) -> Iterable[U_co] | AsyncIterable[U_co] | Awaitable[Iterable[U_co] | None] | None:
        """Return or yield any number of outputs for `element`. It may be async, and None stands for no outputs.

        If it raises, the error follows the outputs that it has yielded, and the next element is processed as usual.
        """
