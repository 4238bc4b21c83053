"""What a regime cost to train."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Cost:
    seconds: float = 0.0  # training work alone: no imports, loading, validation or diagnosis
    trainable_parameters: int = 0
    images_seen: int = 0
    device: str = "cpu"

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
