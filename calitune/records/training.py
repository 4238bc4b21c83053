"""What training leaves beside a model."""

from calitune.records.base import Record


class Cost(Record):
    seconds: float = 0.0  # training work alone: no imports, loading, validation or diagnosis
    trainable_parameters: int = 0
    images_seen: int = 0
    device: str = "cpu"


class Epoch(Record):
    """One row of a fine-tune's history."""

    epoch: int  # from 1
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float
