import numpy as np
import pytest

import asyncpipe as ap


def test_rebatch_keeps_structures_and_promotes_dtypes():
    first, second = ap.range(5).map(lambda x: {"x": np.full(2, x, np.int8), "id": (str(x),)}).batch(2).rebatch(3)
    assert (first["x"].dtype, first["x"][:, 0].tolist()) == (np.int8, [0, 1, 2])
    assert (first["id"], second["id"]) == ((["0", "1", "2"],), (["3", "4"],))
    assert next(iter(ap.from_items([np.array([1]), np.array([0.5])]).rebatch(2))).tolist() == [1, 0.5]
    with pytest.raises(ValueError, match=r"rebatch\(2\).*shape \(2,\).*\(3,\)"):
        list(ap.from_items([np.ones((1, 2)), np.ones((1, 3))]).rebatch(2))
