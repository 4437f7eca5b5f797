"""The demo notebooks run, which also runs their assertions, and their saved outputs are small and clean."""

import pytest

from ..support import ROOT

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

NOTEBOOKS = sorted((ROOT / "demos").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def n_plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.slow
@pytest.mark.download
@each_notebook
def test_a_notebook_runs(path, tmp_path):
    saved, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    nbclient.NotebookClient(fresh, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert n_plots(fresh) == n_plots(saved)


@each_notebook
def test_a_notebook_is_saved_with_small_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert path.stat().st_size < 300_000 and n_plots(notebook) > 0
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr" or "traceback" in output]
