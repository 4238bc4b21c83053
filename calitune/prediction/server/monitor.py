"""What the server has seen: Prometheus metrics, and the test of drift on its latest images."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from calitune.bundle import Bundle
from calitune.core.task import JOINER
from calitune.prediction.drift import drift_warning
from calitune.prediction.predictor import Prediction

WINDOW = 300  # images
FEWEST = 30  # images; someone who tries a few odd ones on a new server has shown no drift
TEST_EVERY = 50  # images, so that the log tells of drift though nobody asks


class Monitor:
    """Request metrics and a sliding window for drift. Only the event loop's thread may use it."""

    def __init__(self, bundle: Bundle, log: Callable[[str], object]) -> None:
        self._bundle, self._log = bundle, log
        self._window: deque[Prediction] = deque(maxlen=WINDOW)
        self._warning: str | None = None
        self._untested = 0
        self.images = 0

        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="calitune", registry=registry)

        self._requests = counter("requests", "Requests to /predict, by their answer.", "status")
        self._images = counter("images", "Images that got a prediction.")
        self._unreadable = counter("unreadable", "Files that could not be read as an image.")
        self._labels = counter("labels", "Images that got this label, referred or not.", "label")
        self._referrals = counter("referrals", "Images referred to a person.", "reason")
        self._seconds = Histogram(
            "calitune_request_seconds", "Time to answer a request with 200.", registry=registry
        )
        self.gauge("drift", "1 if the latest images have drifted.", lambda: bool(self.drift()))
        self.gauge("window_images", "How many images that is judged on.", lambda: len(self._window))
        # A series that appeared with its first image would show no increase for that one.
        for name in bundle.classes:
            self._labels.labels(name)
        for reason in ("unsure", "unfamiliar"):
            self._referrals.labels(reason)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="calitune", registry=self.registry).set_function(read)

    @contextmanager
    def request(self) -> Iterator[None]:
        start, status = time.perf_counter(), 500
        try:
            yield
            status = 200
            self._seconds.observe(time.perf_counter() - start)
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            self._requests.labels(status).inc()

    def record(self, prediction: Prediction) -> None:
        if prediction.label is None:
            self._unreadable.inc()
            return
        self.images += 1
        self._images.inc()
        is_multi_label = self._bundle.task_name == "multi"
        labels = prediction.label.split(JOINER) if is_multi_label else [prediction.label]
        for label in filter(None, labels):
            self._labels.labels(label).inc()
        if prediction.reason:
            self._referrals.labels(prediction.reason).inc()
        self._window.append(prediction)
        self._untested += 1
        if self._untested >= TEST_EVERY:
            self.drift()

    def drift(self) -> str | None:
        """The drift warning for the latest images, if any. Its start and its end are logged."""
        if self._untested and len(self._window) >= FEWEST:
            warning = drift_warning(self._bundle, self._window)
            if warning and not self._warning:
                self._log(f"warning, for the last {len(self._window)} images: {warning}")
            elif self._warning and not warning:
                self._log(f"The last {len(self._window)} images no longer show drift.")
            self._warning, self._untested = warning, 0
        return self._warning
