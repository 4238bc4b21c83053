"""calitune's Python API: the names in `__all__`, and nothing else, are kept stable."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calitune.core.startup import opt_out_of_telemetry

if TYPE_CHECKING:
    from calitune.calibration.temperature import fit_temperature
    from calitune.core.errors import CalituneError
    from calitune.deployment.site import evaluate
    from calitune.fitting import fit
    from calitune.planning.inspector import inspect_training
    from calitune.prediction.predictor import Predictor

__all__ = ["CalituneError", "Predictor", "evaluate", "fit", "fit_temperature", "inspect_training"]

_HOMES = {
    "CalituneError": "core.errors",
    "Predictor": "prediction.predictor",
    "evaluate": "deployment.site",
    "fit": "fitting",
    "fit_temperature": "calibration.temperature",
    "inspect_training": "planning.inspector",
}

opt_out_of_telemetry()  # the libraries read these settings when they are imported


def __getattr__(name: str) -> Any:
    # Imported on first use, because torch takes seconds and most stages do without it.
    if name not in _HOMES:
        raise AttributeError(f"module 'calitune' has no attribute {name!r}")
    return getattr(import_module(f"calitune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
