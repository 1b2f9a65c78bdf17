"""`nearkin condense`: reduce a model to a subset of its training rows."""

from typing import Annotated

from typer import Option

from nearkin._cli.options import JsonOption, ModelArgument
from nearkin._cli.output import check_output_path
from nearkin._cli.quality import print_scores
from nearkin._cli.summary import SummaryDict
from nearkin._cli.terminal import print_json, print_paragraph
from nearkin._cli.update import SaveOption
from nearkin._runtime.atomic_files import lock_file
from nearkin._text.formatting import format_count


def run_condense(
    model_path: ModelArgument,
    *,
    output: SaveOption,
    edit: Annotated[
        bool, Option("--edit", help="Classic classifiers: first drop the rows that their neighbours contradict.")
    ] = False,
    tolerance: Annotated[
        float, Option(metavar="SHARE", help="Other models: by how much the error may grow; 0.02 is 2%.")
    ] = 0.02,
    as_json: JsonOption = False,
) -> None:
    """Make a smaller model that keeps only the rows that matter.

    A classic classifier keeps rows enough for 1-NN to classify every training row rightly. Any other model keeps its
    error within the tolerance.
    """
    from nearkin._inspection.summary import summarize_model
    from nearkin._persistence.model_file import load_model, save_model
    from nearkin._training.condense import condense_model

    check_output_path(output)
    with lock_file(output):
        model = load_model(model_path)
        before: SummaryDict = summarize_model(model) | {"bytes": model_path.stat().st_size}
        condensed = condense_model(model, edit=edit, tolerance=tolerance)
        save_model(condensed, output)
        after: SummaryDict = summarize_model(condensed) | {"bytes": output.stat().st_size}
    if as_json:
        print_json({"before": before, "after": after})
        return
    labeled_scores = []
    for label, summary in (("Before", before), ("After", after)):
        k_suffix = f", k={summary['settings']['n_neighbors']}" if summary["model"] == "classic" else ""
        labeled_scores.append(
            (
                f"{label}: {format_count(summary['rows'], 'row')}, {summary['bytes'] / 1000:,.0f} kB{k_suffix}",
                summary["error"],
            )
        )
    print_scores("On held-out rows", labeled_scores)
    print_paragraph()
    print_paragraph(f"Kept {after['rows'] / before['rows']:.1%} of the rows. Saved to {output}")
