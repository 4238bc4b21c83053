"""How much the server takes on. The command's help imports this, so it imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    megabytes: float = 64  # of a request's body
    megapixels: float = 64  # of an image, by its header
    queue: int = 64  # images accepted and not yet answered; at this many, a request gets 503
    files: int = 256  # of a form
    upload_seconds: float = 60  # so that a stalled client blocks neither the queue nor a shutdown
