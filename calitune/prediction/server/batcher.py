"""One model for all requests. Pictures that arrive while it runs share its next batch."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from calitune.dataset.pixels.images import Picture
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction, predict_batch

PATIENCE = 0.25  # of the last batch's time: how long the next one waits to become as large


@dataclass(frozen=True)
class _Waiting:
    name: str
    picture: Picture
    answer: asyncio.Future[Prediction]


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1)
        self._queue: asyncio.Queue[_Waiting] = asyncio.Queue()

    async def predict(self, name: str, picture: Picture) -> Prediction:
        answer = asyncio.get_running_loop().create_future()
        self._queue.put_nowait(_Waiting(name, picture, answer))
        return await answer

    async def run(self) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        expected, seconds = 1, 0.0
        while True:
            batch = await self._next_batch(expected, PATIENCE * seconds)
            start = loop.time()
            await self._answer(batch)
            # Clients that were just answered come back in a moment. Without waiting for them, they
            # would settle into two groups that take turns, in batches of half the size.
            expected, seconds = len(batch) + self._queue.qsize(), loop.time() - start

    async def _next_batch(self, expected: int, patience: float) -> list[_Waiting]:
        deadline = asyncio.get_running_loop().time() + patience
        batch = [await self._queue.get()]
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while len(batch) < self._engine.batch_size:
                    if len(batch) >= expected and self._queue.empty():
                        break
                    batch.append(await self._queue.get())
        return batch

    async def _answer(self, batch: list[_Waiting]) -> None:
        predictions = predict_batch(self._engine, [(each.name, each.picture) for each in batch])
        try:
            # It is a generator, so the model runs where it is listed.
            listed = await asyncio.wrap_future(self._thread.submit(list, predictions))
        except Exception as error:  # these requests get 500, and the next ones another chance
            for each in batch:
                each.answer.set_exception(error)
        else:
            for each, prediction in zip(batch, listed, strict=True):
                each.answer.set_result(prediction)
