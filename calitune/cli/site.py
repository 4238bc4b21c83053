"""`evaluate` and `recalibrate`: a bundle at another site, outside any project."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calitune.cli.models import BundleFolder, BundleOrGraph
from calitune.cli.options import AsJson, Overrides
from calitune.core import progress
from calitune.core.callers import SiteCaller, advising
from calitune.core.errors import CalituneError, abridge

LABELLED = "Labelled images: class folders, an .npz file, or the folder of a --table."
Table = Annotated[str | None, Option(metavar="NAME", help="A label table inside that folder.")]


def evaluate(
    bundle: BundleOrGraph,
    data: Annotated[Path, Argument(help=LABELLED)],
    table: Table = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where report.html goes.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Score a bundle on labelled images, and say whether its targets hold there."""
    from calitune.deployment.site import evaluate_site, site_json
    from calitune.reporting.findings import message_of
    from calitune.reporting.terminal import closing_text, details_text

    asked = SiteCaller(bundle, data, table, overrides or [], out)
    with advising(asked), progress.shown(sys.stderr):
        result = evaluate_site(asked)
        evaluation, findings = result.evaluation, result.findings
        if as_json:
            print(site_json(result).rstrip(), flush=True)
        if evaluation is None:
            cause = "No image is new to the bundle"
            if result.unknown:
                classes = abridge(map(repr, result.classes), 30)
                cause = f"No image has a class that the bundle knows ({classes})"
            progress.say(f"{cause}, so there are no scores and no report.")
            if not as_json:
                print("\n".join(map(message_of, findings)))
        elif as_json:
            progress.say(f"The report is {asked.report}: open it in a browser." if out else "")
        else:
            print(details_text(evaluation, findings).rstrip())
            print(f"\n{closing_text(evaluation, findings)}")


def recalibrate(
    bundle: BundleFolder,
    out: Annotated[Path, Option(metavar="NEW", help="The new bundle's folder.")],
    data: Annotated[Path | None, Argument(help=LABELLED)] = None,
    table: Table = None,
    unlabelled: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Estimate the classes' prevalences from these images."),
    ] = None,
    prevalence: Annotated[
        list[str] | None,
        Option(metavar="CLASS=VALUE", help="A prevalence, as 0.05 or 5%. Repeat it for more."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write a bundle with the same weights, calibrated for another site."""
    from calitune.deployment import recalibration

    if sum(map(bool, (data, unlabelled, prevalence))) != 1:
        raise CalituneError("give exactly one of labelled DATA, --unlabelled and --prevalence.")
    if not data and (table or overrides):
        raise CalituneError("--table and -S are for labelled DATA.")
    with progress.shown(sys.stdout):
        if data:
            with advising(asked := SiteCaller(bundle, data, table, overrides or [])):
                recalibration.from_labels(asked, out)
        elif unlabelled:
            recalibration.from_unlabelled(bundle, out, unlabelled)
        else:
            recalibration.from_prevalences(bundle, out, _prevalences(prevalence or []))


def _prevalences(pairs: list[str]) -> dict[str, float]:
    prevalences = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.rpartition("="))  # a class may hold a "="
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            value = 0
        if not name or not 0 < value < 1:
            raise CalituneError(
                f"--prevalence takes CLASS=VALUE, above 0 and below 1, such as ill=0.05 or ill=5%, "
                f"not {pair}."
            )
        if name in prevalences:
            raise CalituneError(f"--prevalence names {name!r} twice.")
        prevalences[name] = value
    return prevalences
