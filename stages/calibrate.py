"""Fit one regime's temperature and decision thresholds, on validation alone."""

from calitune.core.logits import Logits

from calitune.calibration.fitted import Calibration
from calitune.core import paths
from calitune.core.files import write_json
from calitune.core.stage import run_stage
from calitune.params.schema import Params


def main(params: Params, regime: str) -> None:
    val = Logits.load(paths.logits(regime, "val"))
    calibration = Calibration.fit(val, params.decision, regime)
    write_json(paths.calibration(regime), calibration.to_dict(), exact=True)
    print(f"{regime}: temperature {calibration.temperature:.3f}")


if __name__ == "__main__":
    run_stage(main)
