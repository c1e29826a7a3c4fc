"""`list_folder`."""

import os
import pickle
from pathlib import Path

import pytest

import asyncpipe as ap
from asyncpipe.image import list_folder
from asyncpipe.testing import assert_resumable


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(root):
    return [(Path(s["path"]).relative_to(root).as_posix(), s["label"], s["class"]) for s in list_folder(root)]


@pytest.fixture
def root(tmp_path):
    return make(tmp_path / "data[1]", *(f"{name}/{number}.jpg" for name in "abc" for number in range(4)))


def test_images_are_sorted_and_labelled_and_the_rest_is_passed_over(tmp_path):
    make(tmp_path, "é/1.webp", "cat/b.PNG", "cat/a/deep/z.Jpeg", "cat/a.tif", "cat-2/1.gif", "Dog/10.jpg", "Dog/9.jpg")
    make(tmp_path, "loose.jpg", "cat/._b.PNG", "cat/.cache/1.jpg", ".git/1.jpg", "__MACOSX/1.jpg", "empty/notes.txt")
    assert listed(tmp_path) == [
        ("Dog/10.jpg", 0, "Dog"),
        ("Dog/9.jpg", 0, "Dog"),
        ("cat/a/deep/z.Jpeg", 1, "cat"),
        ("cat/a.tif", 1, "cat"),
        ("cat/b.PNG", 1, "cat"),
        ("cat-2/1.gif", 2, "cat-2"),
        ("é/1.webp", 4, "é"),
    ]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "data/a/1.jpg", "elsewhere/2.jpg")
    root = tmp_path / "data"
    for link, target in [("b", "../elsewhere"), ("a/self", "."), ("a/up", ".."), ("all", "."), ("a/gone.jpg", "no")]:
        (root / link).symlink_to(target)
    assert listed(root) == [("a/1.jpg", 0, "a"), ("a/gone.jpg", 0, "a"), ("b/2.jpg", 1, "b")]
    (root / "c").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="link leads nowhere.*data/c"):
        list_folder(root)


def test_paths_are_absolute(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    monkeypatch.chdir(root.parent)
    for spelling in (root.name, f"~/{root.name}/"):
        assert list_folder(spelling).peek(1) == [{"path": str(root / "a" / "0.jpg"), "label": 0, "class": "a"}]


def test_it_has_a_length_and_random_access(root):
    samples = list_folder(root)
    everything = list(samples)
    order = list(ap.range(12).shuffle(seed=0))
    assert (len(samples), len(samples.shuffle(seed=0).shard(5, 0))) == (12, 3)
    assert list(samples.shuffle(seed=0).shard(2, 1)) == [everything[position] for position in order[1::2]]
    assert list(pickle.loads(pickle.dumps(samples))) == everything


async def test_it_resumes(root):
    samples = list_folder(root)
    await assert_resumable(lambda: samples.shuffle(seed=0).shard(2, 0).batch(2))


def test_a_state_fits_a_moved_folder_but_not_other_names_or_labels(root):
    with list_folder(root).open() as iterator:
        next(iterator)
        state = iterator.save()
    moved = root.rename(root.with_name("moved"))
    with list_folder(moved).open(state=state) as iterator:
        assert next(iterator)["path"] == str(moved / "a" / "1.jpg")
    (moved / "a2").mkdir()
    with pytest.raises(ap.CheckpointError, match="their names"):
        list_folder(moved).open(state=state)
    (moved / "a2").rmdir()
    (moved / "a" / "0.jpg").rename(moved / "a" / "9.jpg")
    with pytest.raises(ap.CheckpointError, match="their names"):
        list_folder(moved).open(state=state)


def test_a_cache_notices_an_edited_image(root, tmp_path):
    def total():
        return sum(list_folder(root).map(lambda sample: os.path.getsize(sample["path"])).cache(tmp_path / "cache"))

    assert total() == total() == 0
    (root / "b" / "1.jpg").write_bytes(b"new")
    with pytest.warns(ap.PipelineWarning, match="1.jpg"):
        assert total() == 3


def test_a_file_takes_little_more_than_its_name(tmp_path):
    make(tmp_path, *(f"a/{number:04}.jpg" for number in range(1000)))
    assert len(pickle.dumps(list_folder(tmp_path))) < 1000 * (len("a/0000.jpg") + 10)


def test_a_folder_of_the_wrong_kind_is_explained(tmp_path):
    make(tmp_path, "flat/1.jpg", "texts/a/1.txt")
    for name, error, message in [
        ("missing", FileNotFoundError, "needs a folder.*missing"),
        ("flat/1.jpg", NotADirectoryError, "this is a file"),
        ("flat", FileNotFoundError, "there is no subfolder.*list_files"),
        ("texts", FileNotFoundError, "no subfolder has a .jpg"),
    ]:
        with pytest.raises(error, match=message):
            list_folder(tmp_path / name)
    with pytest.raises(ValueError, match="local disk"):
        list_folder("memory://images")
    with pytest.raises(TypeError, match="root must be a path"):
        list_folder(None)
