"""Temperature scaling: probabilities are softmax(logits / T), for the T with the least NLL.

Validation alone chooses T, the decision thresholds and the model that is bundled for prediction.
Held-out images only judge them, later.
"""

from calitune.bundle import write_bundle
from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.decisions.fitting import complete, scale_temperature
from calitune.evaluation.shipping import regime_to_ship
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    calibrations = {}
    vals = {regime: workspace.logits(regime, "val") for regime in paths.REGIMES}
    for regime, val in vals.items():
        scaled = scale_temperature(val, params.decision)
        calibrations[regime] = complete(scaled, val, regime)  # thresholds for the new probabilities
        calibrations[regime].save(workspace / paths.calibration(regime))
        progress.say(f"{regime}: temperature {scaled.temperature:.3f}")

    bundled = regime_to_ship(calibrations, vals)
    write_bundle(
        workspace / paths.BUNDLE,
        workspace / paths.model(bundled),
        bundled,
        calibrations,
        workspace.dataset().preprocessing,
        workspace.pool(),
        workspace.features(bundled, "pool"),
        workspace.fold_features(bundled),
        workspace.self_trained(),
    )
    progress.say(f"{workspace.as_shown(paths.BUNDLE)} holds the {bundled}.")


if __name__ == "__main__":
    run_stage(main)
