"""The errors for a wrong use of the public interface: a bad argument, or a method that does not exist.

Each check names the argument in its error, and otherwise returns the value in plain form.
"""

import inspect
import math
import numbers
import operator
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, TypeVar

from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._util.tasks import is_async

T = TypeVar("T")


def _refuse_type(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__} ({repr(value)[:60]})")


def integer(name: str, value: Any, minimum: int | None = None, wanted: str = "an integer") -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise _refuse_type(name, value, wanted) from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int | None = None) -> int | None:
    return None if value is None else integer(name, value, minimum, "an integer or None")


def amount(name: str, value: Any) -> int | None:
    """A count where -1 and None mean all."""
    number = optional_integer(name, value, -1)
    return None if number == -1 else number


def tunable(name: str, value: Any, minimum: int) -> int | Autotune | None:
    if value is None or value is AUTOTUNE:
        return None if value is None else AUTOTUNE
    if isinstance(value, int) and value == -1:
        raise ValueError(f"{name} must be at least {minimum}, not -1; to have it chosen, pass asyncpipe.AUTOTUNE")
    return integer(name, value, minimum, "an integer or asyncpipe.AUTOTUNE")


def positive(name: str, value: Any, *, zero: bool = False, wanted: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _refuse_type(name, value, wanted)
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {value}")
    return number


def finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _refuse_type(name, value, "a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    return positive(name, value, zero=zero, wanted="a number of seconds")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool) and type(value).__name__ not in ("bool", "bool_"):
        raise _refuse_type(name, value, "True or False")
    return bool(value)


def function(name: str, value: T) -> T:
    if inspect.iscoroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}; pass the function without calling it")
    if not callable(value):
        raise _refuse_type(name, value, "a function")
    return value


def arity(name: str, value: T, *arguments: str) -> T:
    """Refuse a plain function that cannot take these arguments. Other callables show that when they are called."""
    if inspect.isfunction(value):
        code = value.__code__
        least = code.co_argcount - len(value.__defaults__ or ())
        if least > len(arguments) or (code.co_argcount < len(arguments) and not code.co_flags & inspect.CO_VARARGS):
            hint = "; a tuple is not unpacked, and functools.partial binds others" if least > len(arguments) else ""
            takes = ", ".join(code.co_varnames[: code.co_argcount])
            raise TypeError(f"{name} is called as {name}({', '.join(arguments)}), but it takes ({takes}){hint}")
    return value


def plain_function(name: str, value: T, argument: str) -> T:
    """A function of one argument that is called on the loop, and is not awaited."""
    fn: Any = arity(name, function(name, value), argument)
    if is_async(fn):
        remedy = "; work out what has to be awaited in an earlier map" if argument == "element" else ""
        raise TypeError(f"{name} must be a plain function{remedy}")
    return value


def choice(name: str, value: T, choices: Collection[Any]) -> T:
    if not (value is None or isinstance(value, str)):
        raise _refuse_type(name, value, f"one of {', '.join(map(repr, choices))}")
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def executor(value: Any) -> str | Executor | None:
    if isinstance(value, Executor):
        return value
    if value is not None and not isinstance(value, str):
        raise TypeError(f"executor must be a name or a concurrent.futures.Executor, not {value!r}")
    return choice("executor", value, ("inline", "thread", "process", "auto", None))


def path(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise _refuse_type(name, value, "a path")
    if not (text := os.fsdecode(value)):
        raise ValueError(f"{name} must not be empty")
    return text


def exception_types(name: str, values: tuple[Any, ...]) -> tuple[type[BaseException], ...]:
    for value in values:
        if not (isinstance(value, type) and issubclass(value, BaseException)):
            raise _refuse_type(name, value, "exception classes")
    return values


def local_path(name: str, value: Any) -> str:
    if "://" in (text := path(name, value)):
        raise ValueError(f"{name} must be on a local disk, not a URL")
    return os.path.expanduser(text)


def storage_options(value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(value).__name__}")
    integer("storage_options['max_retries']", value.get("max_retries", 0), 0)
    if value.get("idle_timeout") is not None:
        seconds("storage_options['idle_timeout']", value["idle_timeout"])
    return dict(value)


def data(name: str, value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise _refuse_type(name, value, "the bytes that save() returned")
    return bytes(value)


def shard(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list):
        raise TypeError(f"shard must be a pair (num_shards, index) or None, not {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"shard must be a pair (num_shards, index), not {len(value)} values")
    num_shards = integer("shard's num_shards", value[0], 1)
    index = integer("shard's index", value[1], 0)
    if index >= num_shards:
        raise ValueError(f"shard's index must be below its num_shards ({num_shards}), not {index}")
    return num_shards, index


def async_generator_function(name: str, value: T) -> T:
    if inspect.isgeneratorfunction(value) or inspect.iscoroutinefunction(value):
        raise TypeError(f"{name} must be an async generator function: an `async def` with `yield` in it")
    return value


def named(name: Any, default: str) -> str:
    if name is not None and not isinstance(name, str):
        raise _refuse_type("name", name, "a str")
    return default if name is None else name


def stage_name(name: Any, operator_name: str, fn: Callable[..., Any]) -> str:
    """The user's `name=`, or one like `map(decode)`. It also checks `fn`."""
    return named(name, f"{operator_name}({function_name(function('fn', fn))})")


def function_name(fn: Callable[..., Any]) -> str:
    inner = getattr(fn, "func", fn)  # A partial is named after its function.
    return str(getattr(inner, "__name__", type(inner).__name__))


def options(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _option(name, value) for name, value in named.items()}


def _option(name: str, value: Any) -> Any:
    if name in ("background", "allow_pickle"):
        return flag(name, value)
    if name == "close_timeout":
        return seconds(name, value, zero=True)
    if value is None:
        return None
    if name == "autotune":
        return choice(name, value, ("hill_climb", "gradient_descent", None))
    if name == "cpu_budget":
        return positive(name, value, wanted="a number of cores")
    if name in ("ram_budget", "download_budget"):
        return math.ceil(positive(name, value, wanted="a number of bytes"))
    return integer(name, value, 1) if name == "max_run_length" else local_path(name, value)


# What to tell somebody who reaches for a name that another library, or another of our objects, has.

_USE_OPEN = "get the iterator with `async with dataset.open() as it:` or `with dataset.open() as it:`, and use `it.{}`"

ITERATOR_HINTS = {
    name: _USE_OPEN.format(name) for name in ("aclose", "close", "drain", "epoch", "explain", "save", "stats")
}
DATASET_HINTS = ITERATOR_HINTS | {
    "as_numpy_iterator": "loop over the dataset itself",
    "counter": "use asyncpipe.count",
    "from_generator": "use asyncpipe.from_iterable",
    "from_tensor_slices": "use asyncpipe.from_slices",
    "from_tensors": "use asyncpipe.from_items([element])",
    "snapshot": "use cache(path)",
}
DATASET_HINTS |= {
    name: f"sources are functions of the package: use asyncpipe.{name}"
    for name in ("choose_from_datasets", "from_partitions", "list_files", "merge", "range", "sample_from_datasets")
}


def missing_attribute(owner: object, name: str, hints: dict[str, str]) -> AttributeError:
    kind = owner.__name__ if isinstance(owner, type) else type(owner).__name__
    hint = f"; {hints[name]}" if name in hints else ""
    return AttributeError(f"{kind!r} object has no attribute {name!r}{hint}", name=name, obj=owner)


class DatasetType(type):
    """The metaclass of `Dataset`. In tf.data, sources are attributes of the class, so these get a hint too."""

    if not TYPE_CHECKING:

        def __getattr__(cls, name: str) -> Any:
            raise missing_attribute(cls, name, DATASET_HINTS)
