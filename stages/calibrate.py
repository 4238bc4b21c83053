"""Fit one regime's temperature and decision thresholds, on validation alone."""

from calitune.core import paths, progress
from calitune.pipeline.params import Params
from calitune.pipeline.stage import reuse_probe, run_stage


def main(params: Params, regime: str) -> None:
    if reuse_probe(regime, lambda name: paths.logits(name, "val"), paths.calibration):
        return
    # Only now, since these imports take longer than the work.
    from calitune.calibration.fitting import fit_calibration
    from calitune.core.outputs import Outputs

    val = Outputs.load(paths.logits(regime, "val"))
    calibration = fit_calibration(val, params.decision, regime)
    calibration.save(paths.calibration(regime))
    progress.say(f"{regime}: temperature {calibration.temperature:.3f}")


if __name__ == "__main__":
    run_stage(main)
