"""The server's routes, and their description in OpenAPI."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field, create_model

from calitune.core.errors import abridge
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.lingering import Lingering
from calitune.prediction.server.monitor import WINDOW, Monitor
from calitune.prediction.server.service import Service
from calitune.prediction.server.uploads import FORM, is_form
from calitune.version import VERSION
from calitune.web import token_check

_FIELDS: Any = {
    each.name: (each.type, ...) for each in fields(Prediction) if each.name != "heatmap"
}
Answer: Any = create_model("Prediction", **_FIELDS)

# FastAPI cannot infer these, since the body is read by hand.
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}
_BODIES = {"application/octet-stream": {"schema": _FILE}, FORM: {"schema": _FILES}}
_REFUSALS = {
    400: "The form is damaged, or has no file.",
    401: "The server has a token, and the request does not.",
    408: "The body took too long to arrive, or stalled while others waited.",
    413: "The body, or the number of files, is past the server's limit.",
    422: "No file could be read as an image.",
    503: "The server is overloaded. Try again.",
}


class Refusal(BaseModel):
    detail: str = Field(description="The cause, in words.")


class Health(BaseModel):
    status: Literal["ok"]
    model: str = Field(description="The bundle's id, which leads to the commit that made it.")
    images: int = Field(description="Predicted since the server started.")
    drift: str | None = Field(description=f"A warning, if the last {WINDOW} images have drifted.")


def create_app(
    engine: Engine, limits: Limits, token: str | None, log: Callable[[str], object]
) -> FastAPI:
    monitor = Monitor(engine.bundle, log)
    service = Service(engine, limits, monitor)
    guards = [Depends(token_check(token))] if token else []
    html = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    if token:
        html = html.replace('<form id="login" hidden>', '<form id="login">')

    # FastAPI's own pages of documentation load their scripts from the internet.
    app = FastAPI(title="calitune", version=VERSION, docs_url=None, redoc_url=None)
    app.add_middleware(Lingering)

    @app.post(
        "/predict",
        dependencies=guards,
        response_model=Answer | list[Answer],
        responses={code: {"description": why, "model": Refusal} for code, why in _REFUSALS.items()},
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
    )
    async def predict(request: Request) -> Prediction | list[Prediction]:
        """An image file as the body gets one prediction, and a form of files gets a list.

        In that list, a file that cannot be read has an `error` and no label.
        """
        with monitor.request():
            predictions = await service.answer(request)
            if all(each.error for each in predictions):
                causes = abridge((f"{each.path}: {each.error}" for each in predictions), 5, "; ")
                cause = causes if is_form(request) else predictions[0].error
                raise HTTPException(422, f"No image could be read: {cause}.")
        return predictions if is_form(request) else predictions[0]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Health:
        """Report liveness and drift. Drift leaves the status ok: a restart would not mend it."""
        return Health(
            status="ok", model=engine.bundle.id, images=monitor.images, drift=monitor.drift()
        )

    @app.get("/metrics", dependencies=guards, response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Metrics in Prometheus's format."""
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(monitor.registry), media_type=media_type)

    @app.head("/", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html)

    return app
