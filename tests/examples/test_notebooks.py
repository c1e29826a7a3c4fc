import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"

every_notebook = pytest.mark.parametrize("name", ["tour", "bottleneck", "interleave_cache_resume"])


def read(name):
    return nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def plots(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@every_notebook
def test_it_is_stored_as_one_clean_run(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert plots(notebook) >= 2
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        texts = [value for kind, value in output.get("data", {}).items() if kind != "image/png"]
        assert not re.search(r"(?<![\w<:/.])/\w[\w.-]*/\w|\b[A-Z]:\\", "\n".join([output.get("text", ""), *texts]))


@every_notebook
@pytest.mark.timeout(400)
async def test_it_runs(name, tmp_path, monkeypatch):
    """The notebooks assert what their prose claims about the data."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    (folder := tmp_path / "work").mkdir()
    client = NotebookClient(read(name), timeout=120, resources={"metadata": {"path": folder}})
    executed = await client.async_execute()
    assert plots(executed) == plots(read(name))
    assert list(folder.iterdir()) == []
