"""Every notebook runs from top to bottom in a new kernel."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def shown(notebook):
    """What kinds of output each code cell shows. Their numbers may depend on the machine."""
    return [
        {kind for out in cell.outputs for kind in out.get("data", [out.get("name")])} - {"stderr"}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_runs_and_shows_what_was_saved(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINING_STEPS", "3")
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    saved = shown(notebook)
    for cell in notebook.cells:
        cell.get("outputs", []).clear()  # or a cell that is skipped would pass
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(saved) and shown(notebook) == saved
    errors = [
        out.text for cell in notebook.cells for out in cell.get("outputs", []) if out.get("name") == "stderr"
    ]
    assert not [text for text in errors if "Warning" in text]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_saved_outputs_are_complete_and_clean(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        assert not any(out.output_type == "error" or out.get("name") == "stderr" for out in cell.outputs)
        plots = sum("image/png" in out.get("data", {}) for out in cell.outputs)
        assert plots == cell.source.count("plt.show()") + cell.source.count(".plot()")
    assert path.stat().st_size < 150_000
