"""Passes a loader's epoch on to the `set_epoch` of a dataset or a sampler, unless the program calls that itself.

A program's call cannot be told by its effect, since it may name the epoch that is set already, as it does after a peek
at the first batch. So the method is wrapped in its class. Instances, their copies and their pickles stay as they are.
"""

import functools
import inspect
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

from asyncpipe._util import threads

_is_programs: dict[int, bool] = {}  # By the id of each living object that is watched: whether the program sets it.


class _Watched(staticmethod):  # type: ignore[type-arg]
    """Stands in a class for its `set_epoch`, and notes the calls. It is immutable.

    Its base is what makes a cache's identity and a worker's pickler see the function through it.
    """

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = self.__func__

        @functools.wraps(method)
        def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
            if id(self) in _is_programs and not threads.is_ours():  # Some samplers call it themselves, at their end.
                _is_programs[id(self)] = True
            return method(self, *args, **kwargs)

        return set_epoch.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__func__], 0)


def watch(target: Any) -> None:
    """From now on, notice if the program sets the epoch of `target`, unless its method takes more than an epoch."""
    owner = next((cls for cls in type(target).__mro__ if "set_epoch" in vars(cls)), None)
    if owner is None or id(target) in _is_programs or not hasattr(target, "__weakref__"):
        return
    member = vars(owner)["set_epoch"]
    method = member.__func__ if isinstance(member, _Watched) else member
    if not inspect.isfunction(method):
        return
    try:
        inspect.signature(method).bind(target, 0)
    except TypeError:
        return
    owner.set_epoch = _Watched(method)  # type: ignore[attr-defined]
    _is_programs[id(target)] = _has_epoch(target, method.__code__.co_names)
    weakref.finalize(target, _is_programs.pop, id(target), None)


def _has_epoch(target: Any, names: tuple[str, ...]) -> bool:
    """Whether an epoch above 0 has been set already. `names` are those that its `set_epoch` uses."""
    likely = names if len(names) == 1 else [name for name in names if name.lower().endswith("epoch")]
    values = [getattr(target, name, None) for name in ("epoch", *likely)]
    return any(isinstance(value, numbers.Integral) and int(value) > 0 for value in values)


def follows_loader(target: Any) -> bool:
    """Whether `target` has a `set_epoch` that is left to its loader."""
    return _is_programs.get(id(target)) is False


def leave_to_loader(target: Any) -> None:
    if id(target) in _is_programs:
        _is_programs[id(target)] = False


def pass_on(epoch: int, targets: list[Any], call_on: Callable[..., Any]) -> None:
    """Set the epoch of those that follow their loader, each through `call_on(target, method, epoch)`."""
    # A batch sampler usually sets the epoch of its sampler, and must not undo what the program has set there.
    following = [
        target
        for target in targets
        if follows_loader(target) and not _is_programs.get(id(getattr(target, "sampler", None)))
    ]
    try:
        for target in following:
            call_on(target, target.set_epoch, epoch)
    finally:
        for target in following:
            leave_to_loader(target)
