"""The `calitune` program. Commands import what they need when they run, so help is instant."""

import sys
from typing import Annotated

import typer

from calitune.cli import labelling, models, projects, site, tools
from calitune.cli.calibrate import calibrate
from calitune.cli.compare import compare
from calitune.cli.projects import fetch
from calitune.cli.serve import serve
from calitune.core import progress
from calitune.core.errors import plain_errors
from calitune.core.startup import begin_process
from calitune.pipeline.streams import print_as_utf8
from calitune.version import VERSION

app = typer.Typer(
    help="From a few labelled images to a classifier whose probabilities can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (projects.init, fetch, projects.upgrade):
    app.command(rich_help_panel="Start")(command)
app.command("next", rich_help_panel="Label images, in a project")(labelling.next_images)
app.command(rich_help_panel="Label images, in a project")(labelling.label)
for tool in (tools.plan, tools.inspect, tools.lr_range, tools.learning_curve):
    app.command(rich_help_panel="In a project, after `dvc repro prepare`")(tool)
app.command(rich_help_panel="In a project, after `dvc exp run`")(compare)
for use in (models.predict, serve, models.export, site.evaluate, site.recalibrate, calibrate):
    app.command(rich_help_panel="Use a model")(use)


def _print_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    begin_process()
    print_as_utf8()
    # Standard output is for results, which may be JSON.
    with plain_errors(), progress.shown(sys.stderr):
        app()
