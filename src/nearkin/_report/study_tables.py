"""Builders of a comparison report's tables, for both the HTML page and the terminal.

`results` is the dict from `ModelComparison.summarize_results`.
"""

from collections.abc import Iterator

from nearkin._evaluation.formatting import (
    compute_median_magnitude,
    find_k_sweep_indices,
    format_assignments,
    format_estimate,
    format_hyperparameters,
    format_list,
    format_score,
    format_trimmed,
)
from nearkin._report import blocks
from nearkin._report.document import ReportTable
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES, capitalize_first, format_count, format_value

LISTED_K_VALUES = (1, 2, 3, 5, 10, 20, 50, 100)
MAX_LISTED_TERMS = 25
MAX_TABLE_EQUATIONS = 4
MAX_LISTED_BOUNDARIES = 8


def filter_models(results: State, model_type: str) -> list[State]:
    """Return the entries of `results["models"]` whose learner has this `Learner.model_type`."""
    return [model for model in results["models"] if model["kind"] == model_type]


def get_knn_models(results: State) -> dict[str, State]:
    """Return the kNN entries of `results["models"]`, keyed by name without the "kNN on " prefix."""
    return {model["name"].removeprefix("kNN on "): model for model in filter_models(results, "classic")}


def format_score_label(results: State, split_key: str) -> str:
    """Return a label such as "test RMSE". `split_key` is the key "selection" or "scored_on" of `results`."""
    return f"{results[split_key]} {SCORE_NAMES[results['score']]}"


def build_leaderboard_table(results: State) -> ReportTable:
    """Return a table of each model's selected setting, selection score, final score and verdict against the best.

    The verdict column is omitted if there are too few rows to rank the models.
    """
    score_name, models = results["score"], results["models"]
    reference = compute_median_magnitude(model["scores"][score_name]["value"] for model in models)
    rows = [
        [
            model["name"],
            format_hyperparameters(model["setting"]),
            format_score(score_name, model["selection"]["value"], digits=5, reference=reference),
            format_estimate(score_name, model["scores"][score_name], digits=5, reference=reference),
            model["against_best"]["verdict"] if model["against_best"] else "best",
        ]
        for model in models
    ]
    caption = f"{capitalize_first(SCORE_NAMES[score_name])} of each model"
    header = ["model", "setting", results["selection"], results["scored_on"], "verdict"]
    best_indices = [index for index, model in enumerate(models) if not model["against_best"]]
    footnotes = ["± is one standard error. Alike: it cannot be told apart from the best."]
    if not results["decisive"]:
        return ReportTable(
            caption,
            header[:-1],
            [row[:-1] for row in rows],
            text_columns=(0, 1),
            footnotes=["± is one standard error."],
        )
    if results["ranked_rows"] < results["choosing_rows"]:
        footnotes.append(f"Models are ranked on the {results['ranked_rows']:,} rows that each could predict unseen.")
    return ReportTable(
        caption, header, rows, text_columns=(0, 1, 4), highlighted_rows=best_indices, footnotes=footnotes
    )


def build_secondary_score_tables(results: State, max_scores: int) -> Iterator[ReportTable]:
    """Yield tables of each model's final scores other than the selection score, with up to `max_scores` per table."""
    models = {model["name"]: model["scores"] for model in results["models"]}
    scores = [score_name for score_name in results["models"][0]["scores"] if score_name != results["score"]]
    caption = f"Other scores on the {format_count(results['scored_rows'], results['scored_on'] + ' row')}"
    for start in range(0, len(scores), max_scores):
        yield blocks.build_scores_table(
            caption, models, scores[start : start + max_scores], highlighted_rows=[list(models).index(results["best"])]
        )


def build_error_by_k_tables(results: State, max_rows: int, max_models: int) -> Iterator[ReportTable]:
    """Yield tables of kNN tuning scores, with a row per candidate and a column for each of up to `max_models` models.

    With more than `max_rows` candidates, list only each model's best candidate and its variants with k in
    `LISTED_K_VALUES`. With a single candidate, yield nothing.
    """
    models = list(get_knn_models(results).items())
    candidates = models[0][1]["tried"]
    settings = [{name: value for name, value in candidate.items() if name != "error"} for candidate in candidates]
    for start in range(0, len(models) * (len(candidates) > 1), max_models):
        model_batch, candidate_indices = models[start : start + max_models], list(range(len(candidates)))
        if len(candidates) > max_rows:
            best_indices = {settings.index(model["setting"]) for _, model in model_batch}
            sweep_indices = {
                index for _, model in model_batch for index in find_k_sweep_indices(candidates, model["setting"])
            }
            candidate_indices = sorted(
                best_indices | {index for index in sweep_indices if candidates[index]["n_neighbors"] in LISTED_K_VALUES}
            )
        rows = [
            [
                format_hyperparameters(settings[index]),
                *(_format_candidate_score(results, model, index) for _, model in model_batch),
            ]
            for index in candidate_indices
        ]
        caption = f"{capitalize_first(format_score_label(results, 'selection'))} of kNN (* marks the best)"
        footnotes = [f"The JSON has all {len(candidates):,} settings tried."] * (
            len(candidate_indices) < len(candidates)
        )
        yield ReportTable(caption, ["", *(name for name, _ in model_batch)], rows, footnotes=footnotes)


def _format_candidate_score(results: State, model: State, candidate_index: int) -> str:
    """Format the tuning score of one candidate of `model`, prefixed with "* " if it is the selected one."""
    candidate = model["tried"][candidate_index]
    reference = min(other["error"] for other in model["tried"])
    is_best = model["setting"].items() <= candidate.items()
    return "* " * is_best + format_score(results["score"], candidate["error"], digits=5, reference=reference)


def build_coefficient_tables(results: State, digits: int) -> Iterator[ReportTable]:
    """Yield tables of the polynomial learners' coefficients, with a column for each degree and equation.

    Polynomials show `digits` significant digits. Linear and logistic fits show 6, for at most `MAX_LISTED_TERMS` terms.
    A model with more than `MAX_TABLE_EQUATIONS` equations per candidate is skipped.
    """
    for model in filter_models(results, "polynomial"):
        has_degrees = "degree" in model["setting"]
        equations = [
            (format_hyperparameters({"degree": candidate["degree"]}) if has_degrees else "", name, terms, index)
            for index, candidate in enumerate(model["tried"])
            for name, terms in candidate["coefficients"].items()
        ]
        if len(model["tried"][0]["coefficients"]) > MAX_TABLE_EQUATIONS:
            continue
        for start in range(0, len(equations), MAX_TABLE_EQUATIONS):
            equation_batch = equations[start : start + MAX_TABLE_EQUATIONS]
            term_names = list(dict.fromkeys(term for _, _, terms, _ in equation_batch for term in terms))
            shown_names = term_names if has_degrees else term_names[:MAX_LISTED_TERMS]
            rows = [
                [
                    name,
                    *(
                        f"{terms[name]:.{digits if has_degrees else 6}g}" if name in terms else ""
                        for _, _, terms, _ in equation_batch
                    ),
                ]
                for name in shown_names
            ]
            if has_degrees:
                rows.append(
                    [
                        format_score_label(results, "selection"),
                        *(_format_candidate_score(results, model, index) for *_, index in equation_batch),
                    ]
                )
            header = [
                ", ".join(filter(None, [degree, "" if name == "value" else name])) or "coefficient"
                for degree, name, *_ in equation_batch
            ]
            footnotes = [f"The JSON has all {len(term_names):,} terms."] * (len(shown_names) < len(term_names))
            caption_suffix = f", as log odds against {results['classes'][0]}" if results["classes"] else ""
            yield ReportTable(
                f"Coefficients of {model['name']}{caption_suffix}",
                ["term", *header],
                rows,
                highlighted_rows=[len(rows) - 1] * has_degrees,
                footnotes=footnotes,
            )


def describe_boundaries(results: State) -> Iterator[str]:
    """Yield a sentence on where the predicted class changes, for each entry of `results["boundaries"]`."""
    for boundaries in results["boundaries"]:
        values, classes = boundaries["values"], boundaries["classes"]
        prefix = f"By {boundaries['column']}, {format_hyperparameters(boundaries['setting'])}"
        if not values:
            yield f"{prefix}: always {classes[0]}."
        elif len(values) > MAX_LISTED_BOUNDARIES:
            range_text = f"between {format_value(values[0])} and {format_value(values[-1])}"
            yield f"{prefix}: the class changes {len(values):,} times {range_text}."
        else:
            intervals_text = ", ".join(
                f"{label} up to {format_value(value)}" for label, value in zip(classes, values, strict=False)
            )
            yield f"{prefix}: {intervals_text}, then {classes[-1]}."


def build_predictions_table(results: State, query_result: State) -> ReportTable:
    """Return a table of each model's prediction for one query, with flags and tied votes as numbered footnotes."""
    footnote_numbers: dict[str, int] = {}
    rows, predictions = [], query_result["predictions"]
    for entry in predictions:
        remarks = list(entry["flags"])
        if tie_break_results := entry.get("drawn"):
            rules = format_list([f"{label} ({rule})" for rule, label in tie_break_results.items()])
            remarks.append(f"the vote is drawn: the tie-break rules give {rules}")
        references = " ".join(
            f"[{footnote_numbers.setdefault(remark, len(footnote_numbers) + 1)}]" for remark in remarks
        )
        if results["classes"] is None or entry["prediction"] is None:
            prediction_text = format_trimmed(entry["prediction"])
        else:
            prediction_text = f"{entry['prediction']} ({entry['probability']:.0%})"
        has_several_candidates = sum(other["model"] == entry["model"] for other in predictions) > 1
        rows.append(
            [
                entry["model"],
                format_hyperparameters(entry["setting"]) + " *" * (has_several_candidates and entry["chosen"]),
                prediction_text,
                references,
            ]
        )
    notes = [f"[{number}] {remark}" for remark, number in footnote_numbers.items()]
    if any(row[1].endswith("*") for row in rows):
        notes.insert(0, "* marks the setting chosen.")
    if query_result["unanswered"]:
        notes.append(f"Values for other columns are needed by {format_list(query_result['unanswered'])}.")
    best_indices = [
        index for index, entry in enumerate(predictions) if entry["chosen"] and entry["model"] == results["best"]
    ]
    header = ["model", "setting", results["target"], "notes" * bool(footnote_numbers)]
    return ReportTable(
        f"Predictions for {format_assignments(query_result['values'])}",
        header,
        rows,
        text_columns=(0, 1, 3),
        highlighted_rows=best_indices,
        footnotes=notes,
    )
