"""What a notebook's cells display, in a fresh Jupyter kernel."""

import pytest
from data import EXAMPLES

IMAGE_COUNTS_BY_CELL = {
    f"import nearkin; study = nearkin.compare({str(EXAMPLES / 'census.csv')!r}, 'population', learned=False)": 0,
    "study.figures()['scores']": 1,  # before pyplot has loaded its backend
    "study.plot_error_by_k()": 1,
    "study.plot_scores()\nstudy.plot_curves()": 2,
    "figure = study.plot_scores()": 1,
    "figure": 1,
    "study": 0,
    "import matplotlib.pyplot as plt; plt.plot([1, 2])": 1,
    "study.plot_scores(); plt.show()": 1,
    "_, (left, right) = plt.subplots(1, 2); study.plot_scores(ax=left); study.plot_curves(ax=right)": 1,
}


@pytest.mark.slow
def test_each_plot_is_displayed_once():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, IMAGE_COUNTS_BY_CELL)))
    nbclient.execute(notebook)
    image_counts = {
        cell.source: sum("image/png" in output.get("data", ()) for output in cell.outputs) for cell in notebook.cells
    }
    assert image_counts == IMAGE_COUNTS_BY_CELL
