"""The way of one request: a place in the queue, its files, their pictures, their predictions."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import HTTPException, Request

from calitune.dataset.pixels.images import thread_count
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction
from calitune.prediction.server import uploads
from calitune.prediction.server.batcher import Batcher
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.monitor import Monitor

MOST_DECODERS = 4  # each may hold an image of the largest size


class Service:
    def __init__(self, engine: Engine, limits: Limits, monitor: Monitor) -> None:
        self.batcher = Batcher(engine)
        self._how, self._limits, self._monitor = engine.bundle.preprocessing, limits, monitor
        self._decoders = ThreadPoolExecutor(min(thread_count(), MOST_DECODERS))
        self._accepted = 0  # images; a request counts as one until its body has arrived

    async def answer(self, request: Request) -> list[Prediction]:
        with self._places(1):
            body = await uploads.read_body(request, self._limits)
            if uploads.is_form(request):
                form = request.headers["content-type"], body, self._limits
                files = await asyncio.to_thread(uploads.files_of_form, *form)
            else:
                files = [("#0", body)]
        with self._places(len(files)):
            return await asyncio.gather(*(self._predict(*file) for file in files))

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """One free place admits a whole form, or a large one could never be served."""
        if self._accepted >= self._limits.queue:
            problem = f"The server is busy with {self._accepted} images (--max-queue). Try again."
            raise HTTPException(503, problem, headers={"Retry-After": "1"})
        self._accepted += count
        try:
            yield
        finally:
            self._accepted -= count

    async def _predict(self, name: str, content: bytes) -> Prediction:
        decoding = self._decoders.submit(uploads.decode, content, self._how, self._limits)
        picture = await asyncio.wrap_future(decoding)
        if isinstance(picture, str):
            prediction = Prediction(name, error=picture)
        else:
            prediction = await self.batcher.predict(name, picture)
        self._monitor.record(prediction)
        return prediction
