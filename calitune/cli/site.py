"""`evaluate` and `recalibrate`: a bundle at another site, outside any project."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

from calitune.cli.models import BundleFolder, BundleOrGraph, check_new_folder
from calitune.cli.options import AsJson, Overrides
from calitune.core import paths, progress
from calitune.core.callers import SiteCaller, advising
from calitune.core.errors import CalituneError
from calitune.core.files import write_text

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
    from calitune.deployment import site as sites
    from calitune.prediction.predictor import load_engine
    from calitune.reporting.page import Run, render
    from calitune.reporting.terminal import closing_text, details_text

    if out and out.exists() and not out.is_dir():
        raise CalituneError(f"{out} is a file, and --out takes a folder.")
    engine = load_engine(bundle)
    params = sites.site_params(engine.bundle, data, table, overrides or [], refits=False)
    with (
        advising(SiteCaller(bundle, data, table, overrides or [], out)),
        progress.shown(sys.stderr),
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        site = sites.read_site(engine, params, Path(scratch))
        evaluation, findings = sites.evaluate_site(engine.bundle, site, params)
        as_text = sites.site_json if as_json else details_text
        print(as_text(evaluation, findings).rstrip(), flush=True)
        if out:
            run = Run(
                evaluation,
                findings,
                held_out=site.split,
                census=site.census,
                heatmaps=sites.mistakes_drawn(engine, site, evaluation),
            )
            write_text(out / paths.REPORT.name, render(run))
        if not as_json:
            print(f"\n{closing_text(evaluation, findings)}")
        elif out:
            progress.say(f"The report is {out / paths.REPORT.name}: open it in a browser.")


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
    from calitune.calibration.bundle import Method, open_bundle
    from calitune.deployment import recalibration
    from calitune.deployment.site import read_site, site_params
    from calitune.prediction.predictor import load_engine

    if sum(map(bool, (data, unlabelled, prevalence))) != 1:
        raise CalituneError("give exactly one of labelled DATA, --unlabelled and --prevalence.")
    if not data and (table or overrides):
        raise CalituneError("--table and -S are for labelled DATA.")
    check_new_folder(out)
    old = open_bundle(bundle)
    method: Method
    with progress.shown(sys.stdout), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if data:
            params = site_params(old, data, table, overrides or [], refits=True)
            site = read_site(load_engine(bundle), params, Path(scratch))
            method, images = "labelled", len(site.split)
            new = recalibration.from_labels(old, site, params)
        elif unlabelled:
            method = "unlabelled"
            new, images = recalibration.from_unlabelled(load_engine(bundle), unlabelled)
        else:
            method, images = "prevalence", 0
            new = recalibration.from_prevalences(old, _prevalences(prevalence or []))
    recalibration.save_recalibrated(out.resolve(), new, bundle, method, data or unlabelled, images)
    print(f"The new bundle is {out}.")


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
