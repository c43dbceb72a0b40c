"""The tutorial notebook runs in a real kernel."""

import pytest

from manual import ROOT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_it_runs_with_figures_and_progress_bars_and_no_warning(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == 3
    bars = [data["text/plain"] for data in shown if "<progress" in data.get("text/html", "")]
    assert bars == ["12 of 12 runs", "14 of 14 runs"]
    assert outputs[0].text.startswith("INFEASIBLE")
