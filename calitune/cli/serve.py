"""`serve`: a model behind HTTP. It is also the one command of the install without torch."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from typer import Option, Typer

from calitune import web
from calitune.cli.models import BundleOrGraph
from calitune.core.errors import CalituneError, plain_errors
from calitune.core.startup import begin_process
from calitune.prediction.server.limits import Limits


def serve(
    bundle: BundleOrGraph,
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = web.LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(
            envvar="CALITUNE_TOKEN", help="Require this bearer token for /predict and /metrics."
        ),
    ] = None,
    max_megabytes: Annotated[
        float, Option(min=0, help="A larger request gets 413.")
    ] = Limits.megabytes,
    max_megapixels: Annotated[
        float, Option(min=0, help="A larger image is refused before it is decoded.")
    ] = Limits.megapixels,
    max_queue: Annotated[
        int, Option(min=1, help="While this many requests are waiting, another gets 503.")
    ] = Limits.queue,
    max_total_megabytes: Annotated[
        float, Option(min=0, help="The cap on all the uploads in memory. Others wait for room.")
    ] = Limits.total_megabytes,
) -> None:
    """Answer over HTTP: POST an image to /predict, or drop one on the page."""
    web.require_extra("calitune serve")
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise CalituneError("a token is one or more ASCII characters, without spaces.")
    from calitune.prediction.predictor import load_engine
    from calitune.prediction.server.app import create_app

    def announce(address: str) -> None:
        print(f"Serving {bundle} at {address} (Ctrl-C stops it)", flush=True)

    limits = Limits(max_megabytes, max_megapixels, max_queue, max_total_megabytes)
    with web.listen(host, port) as listener:
        # PyTorch keeps a team of OpenMP threads for each living thread that has used it. An idle
        # team here would make the model's own sleep between layers, and double an answer's time.
        with ThreadPoolExecutor(1) as loader:
            engine = loader.submit(load_engine, bundle).result()
        if not (token or web.is_loopback(listener)):
            _log("warning: anyone who can reach this port can use the model. Set CALITUNE_TOKEN.")
        web.run(create_app(engine, limits, token, _log), listener, announce)


def _log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def main() -> None:
    """The `calitune` program of the install without torch."""
    begin_process()
    app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.command()(serve)
    app.callback(help="This install only serves. The full calitune has the other commands.")(
        lambda: None
    )
    with plain_errors():
        app()
