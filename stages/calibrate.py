"""Temperature scaling: probabilities are softmax(logits / T), for the T with the least NLL.

Validation alone chooses T and the decision thresholds. Held-out images only judge them, later.
"""

from calitune.calibration.fitting import complete, scale_temperature
from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace, regime: str) -> None:
    val = workspace.logits(regime, "val")
    scaled = scale_temperature(val, params.decision)
    calibration = complete(scaled, val, regime)  # thresholds for the scaled probabilities

    calibration.save(workspace / paths.calibration(regime))
    progress.say(f"{regime}: temperature {calibration.temperature:.3f}")


if __name__ == "__main__":
    run_stage(main)
