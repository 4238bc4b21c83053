"""Score the regimes before and after calibration, and say what can be believed."""

from calitune.calibration.bundle import unfamiliar_in
from calitune.calibration.stored import Calibration, better_regime
from calitune.checks.stored import Audit, Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Epoch
from calitune.core.files import write_json, write_text
from calitune.core.outputs import Outputs, load_features
from calitune.core.records import Finding, read, write
from calitune.dataset.census import Census
from calitune.evaluation.run import evaluate_run
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting import metrics
from calitune.reporting.terminal import run_text


def main(params: Params) -> None:
    calibrations = {name: Calibration.load(paths.calibration(name)) for name in paths.REGIMES}
    val = {name: Outputs.load(paths.logits(name, "val")) for name in paths.REGIMES}
    test = {name: Outputs.load(paths.logits(name, "test")) for name in paths.REGIMES}
    features = load_features(paths.features(better_regime(calibrations), "test"))
    unfamiliar = unfamiliar_in(paths.BUNDLE, features)
    history = read(list[Epoch], paths.HISTORY)
    earlier = [
        *Census.load(paths.CENSUS).findings,
        *read(list[Finding], paths.COPIES),
        *Audit.load(paths.AUDIT).findings,
        *Diagnosis.load(paths.DIAGNOSIS).findings,
    ]

    evaluation, findings = evaluate_run(
        calibrations, val, test, params.calibration, earlier, unfamiliar
    )

    write_json(paths.SUMMARY, metrics.summary(evaluation))
    write(paths.FINDINGS, findings)
    write_text(paths.DETAILS, metrics.details_json(evaluation))
    write_text(paths.TRAINING_PLOT, metrics.training_csv(history))
    write_text(paths.RELIABILITY_PLOT, metrics.reliability_csv(evaluation))
    progress.say(run_text(evaluation, findings))


if __name__ == "__main__":
    run_stage(main)
