"""Options that several commands share."""

from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Minutes = Annotated[
    float | None,
    Option(min=0, help="Race backbones and sizes for the best run that, with the race, fits this."),
]
Overrides = Annotated[
    list[str] | None,
    Option("-S", "--set-param", metavar="KEY=VALUE", help="Override a parameter, as in DVC."),
]
