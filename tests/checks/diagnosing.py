"""The diagnosis of a fine-tune that is in memory."""

from calitune.checks.diagnosis import SavedResults, diagnose
from calitune.finetune.changes import measure_changes


def diagnosed(probe, tuned, pool):
    results = [SavedResults(each.model.card, each.features, each.val) for each in (probe, tuned)]
    return diagnose(*results, measure_changes(probe.model, tuned, pool), pool)
