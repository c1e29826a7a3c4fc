import collections

import numpy as np
import pytest
import torch

from asyncpipe.torch import Loader
from tests.support.loaders import PAIRS, Pair, Sample, only


class TestTensors:
    @pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16", "float32", "complex64"])
    def test_memory_is_shared(self, dtype):
        array = np.ones((4, 6), dtype)[:, ::2]
        tensor = only(array)
        assert (tensor.data_ptr(), tensor.dtype) == (array.ctypes.data, getattr(torch, dtype))

    @pytest.mark.parametrize(
        "array",
        [
            np.frombuffer(b"abc", np.uint8),
            np.arange(3)[::-1],
            np.arange(3, dtype=">i4"),
            np.broadcast_to(np.arange(2), (2, 2)),
            np.ones(3, "u1,i4")["f1"],
            np.float32(1.5),
        ],
    )
    def test_what_torch_cannot_share_is_copied(self, array):
        before, tensor = array.tolist(), only(array)
        assert tensor.tolist() == before
        tensor += 1
        assert array.tolist() == before

    @pytest.mark.parametrize(
        "value",
        [
            None,
            3,
            ["a", "b"],
            np.array(["a"]),
            np.array([None]),
            np.zeros(1, "M8[s]"),
            np.ma.array([1], mask=[True]),
            torch.ones(1),
            {"name": ("a", 1)},
        ],
    )
    def test_all_else_is_left_alone(self, value):
        assert only(value) is value

    def test_structures_keep_their_classes_and_the_originals_are_not_edited(self):
        one = np.ones(1)
        source = collections.UserDict(a=Pair([one, "x"], (one,)), b=Sample(one, "y"), c=collections.OrderedDict(d=one))
        batch = only(source)
        assert [type(part) for part in (batch, *batch.values())] == [type(part) for part in (source, *source.values())]
        assert all(map(torch.is_tensor, [batch["a"].left[0], batch["a"].right[0], batch["b"].pixels, batch["c"]["d"]]))
        assert (batch["a"].left[1], batch["b"].name) == ("x", "y")
        assert source["a"].left[0] is source["b"].pixels is source["c"]["d"] is one

    def test_every_tensor_goes_to_the_device(self):
        class Graph:
            def to(self, device):
                return f"a graph on {device}"

        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        batch = only({"a": np.ones(2), "b": [torch.ones(1), "x"], "graph": Graph(), "packed": packed}, device="meta")
        assert batch["a"].is_meta and batch["b"][0].is_meta and batch["packed"].data.is_meta
        assert (batch["b"][1], batch["graph"], batch["packed"].batch_sizes.tolist()) == ("x", "a graph on meta", [1, 1])
        assert all(part.is_meta for batch in Loader(PAIRS, 4, device=torch.device("meta")) for part in batch)

    def test_the_cpu_as_device_copies_nothing(self):
        array = np.ones(3)
        assert only(array, device="cpu").data_ptr() == array.ctypes.data

    def test_pin_memory_is_harmless_without_a_gpu(self):
        tensor = only(np.arange(2), pin_memory=True)
        assert (tensor.tolist(), tensor.is_pinned()) == ([0, 1], torch.cuda.is_available())
