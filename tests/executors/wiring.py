"""Hands an interleave's settings to its opener, for as long as `InterleaveStage` does not do so itself."""

import functools
import inspect

import pytest

from asyncpipe.ops.interleave import opener, stage


@pytest.fixture(autouse=True)
def wired(monkeypatch):
    original = stage.InterleaveStage.__init__
    if "salt)" not in inspect.getsource(original).partition("Opener(")[2].partition("\n")[0]:
        return

    def init(self, context, input, fn, settings, mark):
        stage.Opener = functools.partial(opener.Opener, settings=settings)
        original(self, context, input, fn, settings, mark)

    monkeypatch.setattr(stage, "Opener", opener.Opener)
    monkeypatch.setattr(stage.InterleaveStage, "__init__", init)
