"""The `calitune` program. Commands import what they need when they run, so help is instant."""

import typer

from calitune.core.errors import plain_errors

app = typer.Typer(
    help="From a few labelled images to a classifier whose probabilities can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    with plain_errors():
        app()
