"""Pack the regime with the lower calibrated validation NLL, for prediction."""

from calitune.calibration.bundle import write_bundle
from calitune.calibration.stored import Calibration, better_regime
from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    calibrations = {r: Calibration.load(workspace / paths.calibration(r)) for r in paths.REGIMES}
    regime = better_regime(calibrations)
    write_bundle(
        workspace / paths.BUNDLE,
        workspace / paths.model(regime),
        regime,
        calibrations,
        workspace.dataset().preprocessing,
        workspace.pool(),
        workspace.features(regime, "pool"),
        workspace.fold_features(regime),
    )
    progress.say(f"{workspace.as_shown(paths.BUNDLE)} holds the {regime}.")


if __name__ == "__main__":
    run_stage(main)
