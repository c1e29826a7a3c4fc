import contextlib
import threading
import types

import numpy as np
import pytest
import torch

import asyncpipe as ap
from asyncpipe.torch import Loader
from tests.support.loaders import only


class TestSideStream:
    @pytest.fixture
    def calls(self, monkeypatch):
        """CUDA's calls are replaced by notes of them. That shows their order and threads, not that they work."""
        calls, gpu, local = [], torch.device("cuda", 1), threading.local()

        def note(name, result=None):
            calls.append((name, getattr(local, "stream", None), threading.current_thread() is threading.main_thread()))
            return result

        @contextlib.contextmanager
        def on_stream(stream):
            local.stream = "side"
            yield
            local.stream = None

        side = types.SimpleNamespace(record_event=lambda event: note("record_event", event))
        for name, replacement in {
            "is_available": lambda: True,
            "Stream": lambda device: side,
            "Event": lambda blocking: types.SimpleNamespace(synchronize=lambda: note("synchronize")),
            "stream": on_stream,
            "set_device": lambda device: note(f"set_device({device})"),
            "current_device": lambda: 1,
            "current_stream": lambda device: f"the step's on {device}",
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: note("pin_memory", self))
        monkeypatch.setattr(torch.Tensor, "to", lambda self, to, non_blocking=False: note(f"to({non_blocking})", self))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: note(f"record_stream({stream})"))
        for module in ("loader", "reader"):
            monkeypatch.setattr(f"asyncpipe.torch.{module}.checked_device", lambda device: device and gpu)
        return calls

    def test_the_copy_is_finished_in_the_background_and_recorded_on_the_consumers_stream(self, calls):
        assert only(np.arange(2), device="cuda", pin_memory=True).tolist() == [0, 1]
        assert calls == [
            ("set_device(cuda:1)", None, False),
            ("pin_memory", None, False),
            ("to(True)", "side", False),
            ("record_event", None, False),
            ("synchronize", None, False),
            ("record_stream(the step's on cuda:1)", None, True),
        ]

    def test_pinning_alone_is_done_in_the_background(self, calls):
        only(np.arange(2), pin_memory=True)
        assert calls == [("set_device(1)", None, False), ("pin_memory", None, False)]

    def test_what_cannot_be_recorded_is_moved_by_the_consumer(self, calls):
        only(torch.eye(2).to_sparse(), device="cuda", pin_memory=True)
        assert [call for call in calls if call[0].startswith(("to", "pin", "record_s"))] == [("to(False)", None, True)]

    def test_batches_that_were_copied_ahead_are_not_in_the_state(self, calls):
        loader, restarted = Loader(ap.range(9).batch(1), device="cuda"), Loader(ap.range(9).batch(1))
        next(iter(loader))
        restarted.load_state_dict(loader.state_dict())
        assert torch.cat(list(restarted)).tolist() == list(range(1, 9))


@pytest.mark.keeps_resources
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestRealGpu:
    @pytest.mark.parametrize("pin_memory", [False, True])
    def test_a_slow_step_on_a_real_gpu_sees_its_own_batch(self, pin_memory):
        batches = ap.range(50).map(lambda number: np.full(1 << 20, number, np.int32))
        sums = []
        for batch in Loader(batches, device="cuda", pin_memory=pin_memory):
            torch.cuda._sleep(10_000_000)  # so that the batch is dropped while its kernel is still queued
            sums.append(batch.sum())
        assert torch.stack(sums).tolist() == [number << 20 for number in range(50)]

    @pytest.mark.parametrize("pin_memory", [False, True])
    @pytest.mark.parametrize("workers", [0, 2])
    def test_a_torch_dataset_arrives_whole_and_resumes(self, workers, pin_memory):
        samples = [{"x": torch.full((64, 64), float(n)), "pair": (n, np.float16(n)), "name": str(n)} for n in range(40)]

        def make():
            return Loader(samples, batch_size=4, num_workers=workers, device="cuda", pin_memory=pin_memory)

        first, second = make(), make()
        batches = [next(iter(first))]
        second.load_state_dict(first.state_dict())
        batches += list(second)
        for batch, expected in zip(batches, torch.utils.data.DataLoader(samples, batch_size=4), strict=True):
            assert batch.pop("name") == expected.pop("name")
            assert {tensor.device.type for tensor in (batch["x"], *batch["pair"])} == {"cuda"}
            torch.testing.assert_close(batch, expected, check_device=False)

    def test_a_step_on_a_stream_of_its_own_sees_its_own_batch(self):
        batches = ap.range(50).map(lambda number: np.full(1 << 20, number, np.int32))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            sums = []
            for batch in Loader(batches, device="cuda", pin_memory=True):
                torch.cuda._sleep(10_000_000)
                sums.append(batch.sum())
        stream.synchronize()
        assert torch.stack(sums).tolist() == [number << 20 for number in range(50)]

    def test_a_sparse_tensor_is_moved(self):
        moved = only(torch.eye(2).to_sparse(), device="cuda", pin_memory=True)
        assert moved.is_cuda and moved.to_dense().tolist() == [[1, 0], [0, 1]]

    async def test_tensors_on_the_gpu_are_written(self, tmp_path):
        rows = ap.range(3).map(lambda n: {"x": torch.full((2,), n, dtype=torch.bfloat16, device="cuda")})
        await rows.write_jsonl(tmp_path / "lines")
        await rows.write_parquet(tmp_path / "table")
        expected = [{"x": [n, n]} for n in range(3)]
        assert list(ap.read_jsonl(tmp_path / "lines" / "*")) == list(ap.read_parquet(tmp_path / "table")) == expected
