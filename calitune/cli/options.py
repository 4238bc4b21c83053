"""Options that several commands share."""

from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Minutes = Annotated[
    float | None,
    Option(min=0, help="A time budget, planning included. Backbones and sizes are raced for it."),
]
Overrides = Annotated[
    list[str] | None,
    Option("-S", "--set-param", metavar="KEY=VALUE", help="Override a parameter, as in DVC."),
]
