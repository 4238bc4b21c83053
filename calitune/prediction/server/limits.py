"""How much the server takes on. The command's help imports this, so it imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    megabytes: float = 64  # of a request's body
    megapixels: float = 64  # of an image, by its header
    queue: int = 64  # requests that wait for the model, or for room; one more gets 503
    total_megabytes: float = 256  # of all the bodies that are held, and never below `megabytes`
    files: int = 256  # of a form
    upload_seconds: float = 60  # so that a slow client blocks no shutdown
    silent_seconds: float = 2  # after which an upload gives up its bytes, if others wait for room
