"""Draw the two plots of docs/benchmarks.md from that page's tables, so that they cannot disagree with it.

python benchmarks/plots.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
NEARKIN_COLOR, PEER_COLOR = "#0b6e99", "#9aa5ad"


def read_markdown_table(heading):
    """Return the rows of the first table under `heading` in benchmarks.md as dicts, without the bold summary rows."""
    lines = (DOCS_DIRECTORY / "benchmarks.md").read_text().split(f"\n## {heading}\n")[1].splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("|"))
    end = lines.index("", start)
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines[start:end])
    return [dict(zip(names, row, strict=True)) for row in rows if not row[0].startswith("**")]


def save_figure(figure, axes, name):
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(DOCS_DIRECTORY / "images" / name, dpi=110)


def plot_search():
    rows = read_markdown_table("Search")
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    names = [f"{row['data']}, {row['rows x queries x columns']}" for row in rows]
    axes.bar_label(axes.barh(names, [float(row["ratio"]) for row in rows], color=NEARKIN_COLOR), fmt="%.1f", padding=3)
    axes.set_xlabel("times as fast as the fastest peer (build + query)")
    save_figure(figure, axes, "search.png")


def plot_accuracy():
    rows = sorted(read_markdown_table("Accuracy"), key=lambda row: float(row["learned model"]))
    figure, axes = plt.subplots(figsize=(7.5, 6.2), layout="constrained")
    y_coordinates = np.arange(len(rows))
    styles = [("bagged LightGBM", PEER_COLOR, "s"), ("learned model", NEARKIN_COLOR, "o")]
    for column, color, marker in styles:
        axes.plot([float(row[column]) for row in rows], y_coordinates, marker, color=color, label=column, markersize=5)
    axes.set_yticks(y_coordinates, [row["table"] for row in rows])
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.4], map(str, ticks))
    axes.minorticks_off()
    axes.set_xlabel("error over default CatBoost's (left is better)")
    axes.grid(axis="y", color="#eeeeee")
    axes.legend(loc="lower left")
    save_figure(figure, axes, "accuracy.png")


if __name__ == "__main__":
    plot_search()
    plot_accuracy()
