"""Every Python block of the manual runs: each page's in order, in one namespace and an empty folder."""

import ast
import asyncio
import inspect
import io
import re
from pathlib import Path

import pytest
from PIL import Image

import asyncpipe as ap

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, ROOT / "bench" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRAINERS = ROOT / "docs" / "trainers.md"  # tests/trainers has its frameworks, and runs it.


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


@pytest.mark.keeps_resources
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page)) and page not in (README, TRAINERS)], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for block in blocks(page):
            outcome = eval(compile(block, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(outcome):
                runner.run(outcome)


@pytest.mark.keeps_resources
def test_the_readme_trains_resumes_and_runs_its_job(tmp_path, monkeypatch, user_cache):
    """It gets what it leaves to the reader, and a folder for its bucket."""
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (32, 32)).save(jpeg := io.BytesIO(), "JPEG")
    photos = ap.range(150).map(lambda n: {"__key__": str(n), "jpg": jpeg.getvalue(), "cls": str(n)})
    asyncio.run(photos.write_tar("photos", prefix="train", max_file_bytes=100_000))
    Path("prompts.jsonl").write_text("".join(f"{n}\n" for n in range(20)))
    states, seen, crashes = [None], [], [False, False, True, False]

    def train_step(images, labels):
        if crashes.pop(0):
            raise InterruptedError
        assert images.shape == (len(labels), 224, 224, 3)
        seen.extend(labels)

    async def ask(prompt):
        return {"answer": prompt}

    names = {"load_state": lambda: states[-1], "save_state": states.append, "train_step": train_step, "ask": ask}
    training, job = (block.replace("s3://", "") for block in blocks(README))
    with pytest.raises(InterruptedError):
        exec(training, names)
    exec(training + job, names)
    assert sorted(seen) == list(range(150)) != seen
    assert max(map(len, states[1:])) < 1000
    assert list(ap.read_parquet("answers")) == [{"answer": n} for n in range(20)]


def test_the_references_index_has_every_public_name():
    linked = set(re.findall(r"\[`(\w+)`\]", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")))
    methods = {name for name in dir(ap.Dataset) if not name.startswith("_")}
    assert {*ap.__all__, *methods} - linked == {"AUTOTUNE", "Dataset"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
