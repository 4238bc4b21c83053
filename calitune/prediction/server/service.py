"""Handling one request: read its files, admit it to the queue, and predict them in turns."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import Request

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import thread_count
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction
from calitune.prediction.server import uploads
from calitune.prediction.server.batcher import Batcher, Job
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.monitor import Monitor
from calitune.prediction.server.room import Room, busy

MOST_DECODERS = 4  # each may hold an image of the largest size
TURN = 8  # of a form's files, after which it goes to the back of the line


class Service:
    def __init__(self, engine: Engine, limits: Limits, monitor: Monitor) -> None:
        self._batcher = Batcher(engine)
        self._preprocessing = engine.bundle.preprocessing
        self._limits, self._monitor = limits, monitor
        self._decoders = ThreadPoolExecutor(min(thread_count(), MOST_DECODERS))
        self._room = Room(limits)
        self._accepted = 0  # requests whose bodies have arrived
        monitor.gauge("held_bytes", "Bytes of requests' bodies in memory.", lambda: self._room.held)

    async def answer(self, request: Request) -> list[Prediction]:
        self._require_place()  # so that a body is not read in vain
        predictions: list[Prediction] = []
        with self._room.share() as share:
            files = await uploads.read_files(request, share, self._limits)
            with self._place():
                while files:
                    answers = [self._submit(*file) for file in files[:TURN]]
                    del files[:TURN]
                    predictions += [await asyncio.wrap_future(answer) for answer in answers]
        for prediction in predictions:
            self._monitor.record(prediction)
        return predictions

    def _require_place(self) -> None:
        if self._accepted >= self._limits.queue:
            raise busy(f"{self._accepted} requests are waiting (--max-queue)")

    @contextmanager
    def _place(self) -> Iterator[None]:
        self._require_place()
        self._accepted += 1
        try:
            yield
        finally:
            self._accepted -= 1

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
