"""Dynamic batching: pictures that arrive while the model runs share its next batch."""

from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from time import perf_counter
from typing import NamedTuple

from calitune.dataset.pixels.images import Picture
from calitune.prediction.engine import Engine
from calitune.prediction.predictor import Prediction, predict_batch

PATIENCE = 0.5  # of the last batch's time: how long the next one waits for the same clients


class Job(NamedTuple):
    name: str
    picture: Picture
    answer: Future[Prediction]


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue: SimpleQueue[Job] = SimpleQueue()
        self._expected, self._deadline = 1, 0.0
        Thread(target=self._run, daemon=True).start()  # idle once the last request is answered

    def submit(self, job: Job) -> None:
        self._queue.put(job)  # safe from any thread

    def _run(self) -> None:
        while True:
            self._answer(self._next_jobs())

    def _answer(self, jobs: list[Job]) -> None:
        start = perf_counter()
        try:
            predictions = list(predict_batch(self._engine, [(j.name, j.picture) for j in jobs]))
        except Exception as error:  # these requests get 500, and the next ones another chance
            for job in jobs:
                job.answer.set_exception(error)
            return
        # Busy clients come back in a moment. Unless the next batch waits for them, they settle
        # into two groups that take turns, in batches of half the size. A lone client never waits.
        self._expected = len(jobs) + self._queue.qsize()
        self._deadline = perf_counter() + PATIENCE * (perf_counter() - start)
        for job, prediction in zip(jobs, predictions, strict=True):
            job.answer.set_result(prediction)

    def _next_jobs(self) -> list[Job]:
        jobs = [self._queue.get()]
        with suppress(Empty):
            while len(jobs) < self._engine.batch_size:
                patience = self._deadline - perf_counter() if len(jobs) < self._expected else 0
                jobs.append(self._queue.get(timeout=max(0, patience)))
        return jobs
