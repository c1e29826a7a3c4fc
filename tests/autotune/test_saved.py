import dataclasses
import json
import os
from pathlib import Path

import pytest

from asyncpipe.autotune import Model, Parameter, Result, Source, saved
from asyncpipe.errors import DataError

SAMPLE = Path(__file__).with_name("model-v1.json")


def test_the_first_format_still_loads_and_gives_its_answer():
    model = Model.load(SAMPLE)
    stored = model.result
    assert {saved.kind_of(node) for node in model.nodes} == {
        name for name, kind in saved._KINDS.items() if kind.version == 1
    }
    assert model.output_time() == pytest.approx(stored.output_time)
    assert model.optimize().settings == stored.settings
    assert model.optimize("hill_climb", cpu_budget=4, ram_budget=50_000_000).settings == stored.settings
    assert model.optimize(cpu_budget=1).settings != stored.settings


def test_saving_loses_nothing(tmp_path):
    Model.load(SAMPLE).save(tmp_path / "new" / "model.json")
    assert (tmp_path / "new" / "model.json").read_text() == SAMPLE.read_text()
    assert os.listdir(tmp_path / "new") == ["model.json"]


def test_every_field_of_every_class_is_listed_as_stored():
    def names(cls):
        return {field.name for field in dataclasses.fields(cls)}

    assert names(Result) == set(saved._RESULT_FIELDS)
    assert names(Parameter) == set(saved._PARAMETER_FIELDS)
    for kind in saved._KINDS.values():
        assert names(kind.cls) == {*saved._NODE_FIELDS, *kind.extra_fields}


def test_str_shows_every_node():
    model = Model.load(SAMPLE)
    lines = str(model).splitlines()[1:]
    assert [line.split(" [")[0].strip() for line in lines] == [node.name for node in model.nodes]
    assert "\x1b" not in str(Model(Source("\x1b[2J")))


def test_a_folder_gives_its_newest_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="model_dir"):
        Model.load(tmp_path)
    for name, age in (("a", 5), ("b", 9), ("c", 1)):
        Model(Source(name)).save(tmp_path / f"model-{name}.json")
        os.utime(tmp_path / f"model-{name}.json", (age, age))
    assert Model.load(tmp_path).root.name == "b"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: b"\xff" + data, "damaged"),
        (lambda data: data.replace(b'"elements": 1', b'"elements": 2', 1), "checksum"),
        (lambda data: data.replace(b'"version": 1', b'"version": 3'), "newer asyncpipe"),
        (lambda data: b"[1]", "not an asyncpipe model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, edit, message):
    (tmp_path / "bad.json").write_bytes(edit(SAMPLE.read_bytes()))
    with pytest.raises(DataError, match=message) as caught:
        Model.load(tmp_path / "bad.json")
    assert "bad.json" in str(caught.value)


@pytest.mark.parametrize("change", [{"inputs": [0]}, {"kind": "magic"}, {"elements": "many"}, {"colour": 1}])
def test_nonsense_under_a_right_checksum_is_damage(tmp_path, change):
    document = json.loads(SAMPLE.read_bytes())
    document["model"]["nodes"][0].update(change)
    document["checksum"] = saved._checksum(document["model"])
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(DataError, match="damaged"):
        Model.load(tmp_path / "bad.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(temporary, target):
        raise OSError("no space left")

    Model(Source("old")).save(tmp_path / "model.json")
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match="no space"):
        Model(Source("new")).save(tmp_path / "model.json")
    assert os.listdir(tmp_path) == ["model.json"]
    assert Model.load(tmp_path).root.name == "old"
