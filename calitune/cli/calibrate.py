"""`calitune calibrate`: temperature, scores and decisions for logits from any model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def calibrate(
    val: Annotated[Path, Argument(help="Validation logits, on which everything is fitted.")],
    test: Annotated[Path | None, Option(help="Held-out logits, for scores only.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="The files hold probabilities, not logits.")
    ] = False,
    logits: Annotated[
        str | None,
        Option(metavar="A,B,C", help="The classes' columns in a CSV, or the array of logits."),
    ] = None,
    labels: Annotated[
        str | None,
        Option(metavar="NAME", help="The true labels' column or array, or 0/1 columns: A,B,C."),
    ] = None,
    task: Annotated[str, Option(help="single (softmax), or multi (sigmoids).")] = "auto",
    label_separator: Annotated[
        str | None, Option(help="The separator in a multi-label cell.", show_default="|")
    ] = None,
    groups: Annotated[
        str | None, Option(metavar="NAME", help="The column or array of patients or scenes.")
    ] = None,
    bins: Annotated[int, Option(help="Bins of the ECE.")] = 15,
    resamples: Annotated[int, Option(help="Bootstrap resamples behind each interval.")] = 1000,
    target_accuracy: Annotated[
        float, Option(help="Accuracy wanted on the rows that are not referred.")
    ] = 0.95,
    max_missed: Annotated[
        str, Option(help="Proportion of a class that may be wrong and not referred, or null.")
    ] = "auto",
    max_referred: Annotated[
        float | None, Option(help="Proportion of rows that a person can look at.")
    ] = None,
    coverage: Annotated[
        float, Option(help="Proportion of prediction sets that should hold the true class.")
    ] = 0.9,
    target_sensitivity: Annotated[
        float, Option(help="For two classes: proportion of positives to catch.")
    ] = 0.95,
    positive_class: Annotated[
        str | None, Option(help="For two classes: the positive one.", show_default="the rarer")
    ] = None,
    rule: Annotated[
        str, Option(help="How labels are chosen, as by decision.rule; for example, balanced.")
    ] = "most_probable",
) -> None:
    """Fit a temperature to any model's logits, and say whether it helps.

    A file is an .npz with `logits` and `labels`, or a CSV with `label` and one column per class.
    """
    from calitune.core import progress
    from calitune.core.callers import LogitsCaller, advising
    from calitune.decisions.fitting import fit_calibration
    from calitune.evaluation.logit_files import read_splits, require_apart
    from calitune.evaluation.logit_table import Form
    from calitune.evaluation.run import evaluate_model
    from calitune.pipeline.params import apply_overrides, parse_params
    from calitune.reporting.metric_files import model_json
    from calitune.reporting.terminal import model_text

    decision = {
        "target_accuracy": target_accuracy,
        "max_referred": max_referred,
        "unfamiliar_share": 0,  # logits alone do not show it
        "coverage": coverage,
        "target_sensitivity": target_sensitivity,
        "positive_class": positive_class,
        "rule": rule,
    }
    scoring = {"bins": bins, "resamples": resamples}
    values = {"data": {"task": task}, "calibration": scoring, "decision": decision}
    params = parse_params(apply_overrides(values, [f"decision.max_missed={max_missed}"]))
    form = Form(
        logits, labels, groups, probabilities, params.data.task, label_separator, positive_class
    )
    with progress.shown(sys.stderr if json else sys.stdout):
        val_outputs, test_outputs = read_splits(val, test, form)
    if test_outputs is not None:
        require_apart(val_outputs, test_outputs)
    calibration = fit_calibration(val_outputs, params.decision)
    with advising(LogitsCaller()):
        evaluation, findings = evaluate_model(
            calibration, val_outputs, test_outputs, params.calibration
        )
    if json:
        echo(model_json(evaluation, findings), nl=False)
    else:
        echo(model_text(evaluation, findings))
