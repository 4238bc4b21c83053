"""Score both regimes before and after calibration, and say what can be believed."""

from calitune.core.logits import Logits

from calitune.calibration.fitted import Calibration
from calitune.core import paths
from calitune.core.files import read_json, write_json, write_text
from calitune.core.stage import run_stage
from calitune.params.schema import Params
from calitune.reporting import results
from calitune.reporting.terminal import print_run


def main(params: Params) -> None:
    calibrations = {
        r: Calibration.from_dict(read_json(paths.calibration(r))) for r in paths.REGIMES
    }
    val = {regime: Logits.load(paths.logits(regime, "val")) for regime in paths.REGIMES}
    test = {regime: Logits.load(paths.logits(regime, "test")) for regime in paths.REGIMES}
    details, found = results.evaluate(calibrations, val, test, params.calibration)
    earlier = read_json(paths.CENSUS)["findings"] + read_json(paths.DIAGNOSIS)["findings"]
    findings = results.merged(earlier, found)

    write_json(paths.SUMMARY, results.summary(details))
    write_json(paths.FINDINGS, findings)
    write_text(paths.DETAILS, results.compact_json(details))
    write_text(paths.TRAINING_PLOT, results.training_csv(read_json(paths.HISTORY)))
    write_text(paths.RELIABILITY_PLOT, results.reliability_csv(details))
    print_run(details, findings)


if __name__ == "__main__":
    run_stage(main)
