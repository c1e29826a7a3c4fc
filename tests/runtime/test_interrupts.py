"""A state is right at any instant, and a read may be interrupted anywhere."""

import asyncio
import gc
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on

PACKAGE = str(Path(ap.__file__).parent)
COUNT = 5
PIPELINES = {
    "plain": lambda: ap.range(COUNT).with_options(max_run_length=3),
    "buffered": lambda: ap.range(COUNT).prefetch(2),
    "failing": lambda: ap.range(COUNT).map(fail_on(1, 2, 4)).with_options(max_run_length=3),
}


class AtLine:
    """Calls `action` before the `number`th line that this thread runs in the package, or in the library beneath it."""

    def __init__(self, number, action, files=None):
        self.left, self.action, self.files = number, action, files

    def __enter__(self):
        gc.disable()  # The collector's callbacks would count as lines, and Python swallows what they raise.
        sys.settrace(self._call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)
        gc.enable()

    def _call(self, frame, event, argument):
        if self.files is not None and os.path.basename(frame.f_code.co_filename) not in self.files:
            return None
        while frame is not None and frame.f_code.co_name not in ("__next__", "__anext__"):
            frame = frame.f_back
        return self._line if frame is not None and frame.f_code.co_filename.startswith(PACKAGE) else None

    def _line(self, frame, event, argument):
        if event == "line":
            self.left -= 1
            if self.left == 0:
                self.action()
        return self._line


def interrupt():
    raise KeyboardInterrupt


def read_into(found, iterator):
    """In a generator's frame. Raising from a trace function in an `except` block leaves that error current there."""
    return next(_read_into(found, iterator) for _ in range(1))


def _read_into(found, iterator):
    while True:
        try:
            for element in iterator:
                found.append(element)
            return found
        except Boom:
            found.append(ERROR)


def check_state(dataset, found, state, whole):
    """After an error, a state stands before it until the next element has come."""
    rest = read_into([], iter(dataset.open(state=state)))
    assert found + rest == whole or (found[-1:] == [ERROR] and found[:-1] + rest == whole)


def every_line():
    """The number of lines varies with timing, so this goes on until three passes in a row had fewer."""
    lines, short = [], 0
    while short < 3:
        assert len(lines) < 5000
        yield lines
        short = short + 1 if lines[-1].left > 0 else 0
    assert len(lines) > 100


@pytest.mark.parametrize("name", PIPELINES)
def test_an_interrupt_at_any_line_loses_nothing_and_reading_goes_on(name):
    dataset = PIPELINES[name]()
    whole = read_into([], iter(dataset))
    for lines in every_line():
        found = []
        lines.append(AtLine(len(lines) + 1, interrupt))
        with dataset.open() as iterator:
            try:
                with lines[-1]:
                    read_into(found, iterator)
            except KeyboardInterrupt as interruption:
                check_state(dataset, found, iterator.save(), whole)
                if isinstance(interruption.__context__, Boom):  # it came while that error was on its way
                    found.append(ERROR)
            if name == "failing":  # a line can also be interrupted just before the `raise`, which a signal cannot
                assert [x for x in read_into(found, iterator) if x != ERROR] == [x for x in whole if x != ERROR]
            else:
                assert read_into(found, iterator) == whole


@pytest.mark.parametrize(("name", "closes"), [("buffered", True), ("failing", True), ("failing", False)])
def test_a_handler_may_save_and_close_at_any_line(name, closes):
    dataset = PIPELINES[name]()
    whole = read_into([], iter(dataset))
    for lines in every_line():
        found, saved = [], []
        with dataset.open() as iterator:

            def handler(found=found, saved=saved):
                saved.append((list(found), iterator.save()))
                if closes:
                    iterator.close()

            lines.append(AtLine(len(lines) + 1, handler))
            with lines[-1]:
                read_into(found, iterator)
        for before, state in [*saved, (found, iterator.save())]:
            check_state(dataset, before, state, whole)


def test_an_async_read_may_be_interrupted_at_any_line():
    """Of its own. asyncio's are left out: they cannot bear it, so `asyncio.run` turns Ctrl-C into a cancel."""
    dataset = PIPELINES["buffered"]()

    async def main(line):
        found = []
        async with dataset.open() as iterator:
            try:
                with line:
                    async for element in iterator:
                        found.append(element)
            except KeyboardInterrupt:
                assert found + [x async for x in dataset.open(state=iterator.save())] == list(range(COUNT))
            assert found + [x async for x in iterator] == list(range(COUNT))

    for lines in every_line():
        lines.append(AtLine(len(lines) + 1, interrupt, ("iterators.py", "consumer.py")))
        asyncio.run(main(lines[-1]))


def test_a_loader_loses_no_batch_on_its_way_to_the_device():
    torch = pytest.importorskip("asyncpipe.torch")
    for lines in every_line():
        loader, restarted = (torch.Loader(ap.range(4).batch(2), device="cpu") for _ in range(2))
        found, iterator = [], iter(loader)
        lines.append(AtLine(len(lines) + 1, interrupt))
        try:
            with lines[-1]:
                read_into(found, iterator)
        except KeyboardInterrupt:
            if not (state := loader.state_dict())["after_end"]:
                restarted.load_state_dict(state)
                found += restarted
        iterator.close()
        assert [batch.tolist() for batch in found] == [[0, 1], [2, 3]]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_real_signals_lose_nothing():
    dataset = ap.count().map(abs).prefetch()
    before = signal.signal(signal.SIGUSR1, lambda *_: interrupt())
    try:
        for attempt in range(100):
            with dataset.open() as iterator:
                last, timer = -1, threading.Timer(attempt % 10 / 2000, os.kill, (os.getpid(), signal.SIGUSR1))
                armed = threading.Lock()
                armed.acquire()
                starter = threading.Thread(target=lambda armed=armed, timer=timer: armed.acquire() and timer.run())
                starter.start()
                try:
                    armed.release()
                    for last in iterator:  # noqa: B007
                        pass
                except KeyboardInterrupt:
                    state = iterator.save()
                starter.join()
                assert next(iterator) == last + 1
            assert next(iter(dataset.open(state=state))) == last + 1
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_another_thread_may_save_while_the_consumer_reads():
    dataset = ap.count().map(abs).prefetch()
    last, saved, interval = -1, [], sys.getswitchinterval()

    def save():
        for _ in range(150):
            saved.append((last, iterator.save(), last))

    sys.setswitchinterval(1e-5)
    try:
        with dataset.open() as iterator:
            saver = threading.Thread(target=save)
            for last in iterator:
                if last == 20_000:
                    saver.start()
                elif len(saved) == 150:
                    break
            saver.join()
    finally:
        sys.setswitchinterval(interval)
    for low, state, high in saved:
        with dataset.open(state=state) as iterator:
            assert low < next(iterator) <= high + 2


def test_threads_that_share_an_iterator_get_each_outcome_once():
    parts = [[] for _ in range(4)]
    with ap.range(60_000).map(fail_on(*range(0, 60_000, 7001))).open() as iterator:
        threads = [threading.Thread(target=read_into, args=(part, iterator)) for part in parts]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = list(itertools.chain(*parts))
    assert found.count(ERROR) == 9
    assert sorted(x for x in found if x != ERROR) == [x for x in range(60_000) if x % 7001]


def test_ctrl_c_that_reaches_another_thread_shows_no_exception_of_ours():
    async def interrupt(_):
        await asyncio.sleep(0.05)
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(600)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ap.range(1).map(interrupt).open() as iterator, pytest.raises(KeyboardInterrupt) as caught:
            next(iterator)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert caught.value.__context__ is None
