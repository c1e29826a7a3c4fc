"""The public names and signatures are kept for good. `public_names.txt` lists them, and may only grow."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".autotune", ".dask", ".image", ".service", ".testing", ".tfrecord", ".torch"]
TRAINER_MODULES = [".huggingface", ".lightning"]  # tests/trainers has their frameworks, and checks them.


def describe_signature(fn):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    text = re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))
    return text + " async" * inspect.iscoroutinefunction(fn)


def members(cls, modules=MODULES):
    """What the class has from this package, but not from another public class."""
    inherited = {base for _, other in exported(modules) if other in cls.__mro__[1:] for base in other.__mro__}
    bases = [base for base in cls.__mro__ if base.__module__.startswith("asyncpipe") and base not in inherited]
    own = {name for base in bases for name in [*vars(base), *inspect.get_annotations(base)]}
    return {name: inspect.getattr_static(cls, name, None) for name in sorted(own) if not name.startswith("_")}


def exported(modules):
    for suffix in modules:
        module = importlib.import_module(f"asyncpipe{suffix}")
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def surface(modules):
    made_by_the_library = {"asyncpipe." + name for name in ("AsyncIterator", "Dataset", "Iterator", "Report")}
    made_by_the_library.add("asyncpipe.huggingface.Trainer")  # Its arguments are those of its base.
    for name, value in exported(modules):
        if not inspect.isclass(value):
            yield name + (describe_signature(value) if callable(value) else "")
        elif issubclass(value, BaseException | enum.Enum):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + ("" if name in made_by_the_library else describe_signature(value))
            for key, member in members(value, modules).items():
                is_method = inspect.isroutine(getattr(value, key, None)) and not inspect.isdatadescriptor(member)
                yield f"{name}.{key}" + (
                    describe_signature(getattr(value, key)) if is_method and callable(getattr(value, key)) else ""
                )


def pinned(modules):
    lines = PINNED.read_text(encoding="utf-8").splitlines()
    prefixes = tuple(f"asyncpipe{suffix}." for suffix in TRAINER_MODULES)
    return [line for line in lines if line.startswith(prefixes) == (modules == TRAINER_MODULES)]


def test_the_surface_is_as_pinned():
    assert sorted(surface(MODULES)) == pinned(MODULES)


@pytest.mark.parametrize("suffix", [suffix for suffix in MODULES if suffix != ".autotune"])
def test_each_public_function_and_class_has_an_example(suffix):
    module = importlib.import_module(f"asyncpipe{suffix}")
    values = [getattr(module, name) for name in module.__all__]
    values += members(module.Dataset).values() if not suffix else []
    assert [value.__name__ for value in values if callable(value) and ">>>" not in (value.__doc__ or "")] == []
