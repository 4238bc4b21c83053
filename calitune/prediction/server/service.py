"""Handling one request: admit it to the queue, read its files, decode them and predict."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import HTTPException, Request

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import thread_count
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction
from calitune.prediction.server import uploads
from calitune.prediction.server.batcher import Batcher, Job
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.monitor import Monitor

MOST_DECODERS = 4  # each may hold an image of the largest size


class Service:
    def __init__(self, engine: Engine, limits: Limits, monitor: Monitor) -> None:
        self._batcher = Batcher(engine)
        self._preprocessing = engine.bundle.preprocessing
        self._limits, self._monitor = limits, monitor
        self._decoders = ThreadPoolExecutor(min(thread_count(), MOST_DECODERS))
        self._accepted = 0  # images; a request counts as one until its body has arrived

    async def answer(self, request: Request) -> list[Prediction]:
        with self._queue_slots(1):
            body = await uploads.read_body(request, self._limits)
            if uploads.is_form(request):
                form = request.headers["content-type"], body, self._limits
                files = await asyncio.to_thread(uploads.files_of_form, *form)
            else:
                files = [("#0", body)]
        with self._queue_slots(len(files)):
            answers = [self._submit(name, content) for name, content in files]
            predictions = [await asyncio.wrap_future(answer) for answer in answers]
        for prediction in predictions:
            self._monitor.record(prediction)
        return predictions

    @contextmanager
    def _queue_slots(self, count: int) -> Iterator[None]:
        """Hold queue slots, or raise 503. One free slot admits a whole form, however large."""
        if self._accepted >= self._limits.queue:
            problem = f"The server is busy with {self._accepted} images (--max-queue). Try again."
            raise HTTPException(503, problem, headers={"Retry-After": "1"})
        self._accepted += count
        try:
            yield
        finally:
            self._accepted -= count

    def _submit(self, name: str, content: bytes) -> Future[Prediction]:
        """Decode in a thread, which passes the picture to the batcher without the event loop."""
        answer: Future[Prediction] = Future()

        def decode() -> None:
            try:
                picture = uploads.decode(content, self._preprocessing, self._limits)
            except CalituneError as error:
                answer.set_result(Prediction(name, error=str(error)))
            except Exception as error:  # such as running out of memory
                answer.set_exception(error)
            else:
                self._batcher.submit(Job(name, picture, answer))

        self._decoders.submit(decode)
        return answer
