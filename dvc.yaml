# Each stage lists its data, then exactly the code that it imports; tests/pipeline/test_graph.py
# checks both. No stage that trains, fits or chooses depends on a held-out file.
stages:
  example:
    desc: Write scikit-learn's handwritten digits as class folders
    cmd: python -m stages.example
    deps:
      - stages/example.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/dataset/public.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
    outs:
      - data/example

  prepare:
    desc: Split the images, and decode them once into a store a split
    cmd: python -m stages.prepare
    deps:
      - ${data.source}
      - corrections.csv
      - stages/prepare.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/tables.py
      - calitune/core/text.py
      - calitune/dataset/arrays.py
      - calitune/dataset/bands.py
      - calitune/dataset/cache.py
      - calitune/dataset/census.py
      - calitune/dataset/checks.py
      - calitune/dataset/classes.py
      - calitune/dataset/contact_sheet.py
      - calitune/dataset/corrections.py
      - calitune/dataset/entries.py
      - calitune/dataset/exports.py
      - calitune/dataset/finder.py
      - calitune/dataset/folders.py
      - calitune/dataset/folds.py
      - calitune/dataset/formats
      - calitune/dataset/images.py
      - calitune/dataset/label_cells.py
      - calitune/dataset/label_table.py
      - calitune/dataset/labels.py
      - calitune/dataset/layouts.py
      - calitune/dataset/levels.py
      - calitune/dataset/pack.py
      - calitune/dataset/prepare.py
      - calitune/dataset/sources.py
      - calitune/dataset/splits.py
      - calitune/dataset/suggest.py
      - calitune/dataset/threads.py
      - calitune/dataset/walk.py
      - calitune/dataset/window.py
      - calitune/params/data.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/checks.py
      - calitune/records/dataset.py
      - calitune/records/findings.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
    params:
      - data
    outs:
      - data/prepared/manifest.csv
      - data/prepared/dataset.json
      - data/prepared/census.json
      - data/prepared/contact_sheet.jpg
      - data/prepared/train
      - data/prepared/val
      - data/prepared/test

  probe:
    desc: Solve a linear head on the frozen backbone (the floor)
    cmd: python -m stages.probe
    deps:
      - data/prepared/dataset.json
      - data/prepared/train
      - data/prepared/val
      - weights
      - stages/probe.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/network
      - calitune/params/file.py
      - calitune/params/model.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/card.py
      - calitune/records/dataset.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/records/training.py
      - calitune/training/logistic.py
      - calitune/training/probe.py
      - calitune/training/stopwatch.py
      - calitune/training/trained.py
    params:
      - seed
      - model
    outs:
      - models/probe/model
      - models/probe/cost.json
      - data/features/probe/pool.npy
      - data/logits/probe/val.npz
      - data/audit/logits.npz

  audit:
    desc: Rank the training and validation labels by how wrong they look
    cmd: python -m stages.audit
    deps:
      - data/audit/logits.npz
      - stages/audit.py
      - calitune/advice/audit.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/tables.py
      - calitune/core/text.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/audit.py
      - calitune/records/base.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/rows.py
      - calitune/records/task.py
    outs:
      - data/audit/suspects.csv
      - data/audit/audit.json

  finetune:
    desc: Train the backbone too (the ceiling)
    cmd: python -m stages.finetune
    deps:
      - data/prepared/dataset.json
      - data/prepared/train
      - data/prepared/val
      - data/features/probe/pool.npy
      - data/logits/probe/val.npz
      - models/probe/model
      - stages/finetune.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/network
      - calitune/params/file.py
      - calitune/params/finetune.py
      - calitune/params/model.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/card.py
      - calitune/records/dataset.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/records/training.py
      - calitune/training
    params:
      - seed
      - finetune
    outs:
      - models/finetune/model
      - models/finetune/history.json
      - models/finetune/cost.json
      - data/features/finetune/pool.npy
      - data/logits/finetune/val.npz

  diagnose:
    desc: Look for the ways in which a fine-tune fails without an error
    cmd: python -m stages.diagnose
    deps:
      - data/prepared/dataset.json
      - data/prepared/train
      - data/prepared/val
      - data/features/probe/pool.npy
      - data/features/finetune/pool.npy
      - data/logits/probe/val.npz
      - data/logits/finetune/val.npz
      - models/probe/model
      - models/finetune/model
      - models/finetune/history.json
      - stages/diagnose.py
      - calitune/advice/diagnosis.py
      - calitune/advice/measures.py
      - calitune/calibration/shares.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/evaluation/bootstrap.py
      - calitune/evaluation/scores.py
      - calitune/evaluation/significance.py
      - calitune/network
      - calitune/params/calibration.py
      - calitune/params/decision.py
      - calitune/params/file.py
      - calitune/params/finetune.py
      - calitune/params/model.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/calibration.py
      - calitune/records/card.py
      - calitune/records/dataset.py
      - calitune/records/diagnosis.py
      - calitune/records/evaluation.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/records/training.py
      - calitune/training/augment.py
      - calitune/training/logistic.py
      - calitune/training/rates.py
      - calitune/training/recipe.py
      - calitune/training/trained.py
    outs:
      - models/finetune/diagnosis.json

  # A fine-tune of no epochs reuses the probe's results, so it runs after them.
  logits:
    foreach:
      probe: {after: data/prepared/dataset.json}
      finetune: {after: data/logits/probe/test.npz}
    do:
      desc: Dump uncalibrated held-out logits
      cmd: python -m stages.logits ${key}
      deps:
        - ${item.after}
        - data/prepared/test
        - models/${key}/model
        - stages/logits.py
        - calitune/core/errors.py
        - calitune/core/files.py
        - calitune/core/paths.py
        - calitune/core/progress.py
        - calitune/network
        - calitune/params/file.py
        - calitune/params/model.py
        - calitune/params/schema.py
        - calitune/params/section.py
        - calitune/project/stage.py
        - calitune/records/base.py
        - calitune/records/card.py
        - calitune/records/dataset.py
        - calitune/records/features.py
        - calitune/records/findings.py
        - calitune/records/heatmaps.py
        - calitune/records/outputs.py
        - calitune/records/overlay.py
        - calitune/records/rows.py
        - calitune/records/split.py
        - calitune/records/task.py
        - calitune/serving/heatmaps.py
      outs:
        - data/logits/${key}/test.npz
        - data/logits/${key}/heatmaps.npz
        - data/features/${key}/test.npy

  copies:
    desc: Find resized or recompressed copies of one picture in two splits
    cmd: python -m stages.copies
    deps:
      - data/prepared/dataset.json
      - data/prepared/train
      - data/prepared/val
      - data/prepared/test
      - data/features/probe/pool.npy
      - data/features/probe/test.npy
      - stages/copies.py
      - calitune/advice/copies.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/text.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/dataset.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
    outs:
      - data/audit/copies.json

  calibrate:
    foreach:
      probe: {after: data/prepared/dataset.json}
      finetune: {after: models/probe/calibration.json}
    do:
      desc: Fit the temperature and the decision thresholds on validation alone
      cmd: python -m stages.calibrate ${key}
      deps:
        - ${item.after}
        - data/logits/${key}/val.npz
        - stages/calibrate.py
        - calitune/calibration/by_label.py
        - calitune/calibration/cautions.py
        - calitune/calibration/decisions.py
        - calitune/calibration/fitting.py
        - calitune/calibration/shares.py
        - calitune/calibration/temperature.py
        - calitune/calibration/thresholds.py
        - calitune/core/errors.py
        - calitune/core/files.py
        - calitune/core/paths.py
        - calitune/core/progress.py
        - calitune/core/text.py
        - calitune/params/decision.py
        - calitune/params/file.py
        - calitune/params/schema.py
        - calitune/params/section.py
        - calitune/project/stage.py
        - calitune/records/base.py
        - calitune/records/calibration.py
        - calitune/records/checks.py
        - calitune/records/findings.py
        - calitune/records/outputs.py
        - calitune/records/rows.py
        - calitune/records/task.py
      params:
        - decision
      outs:
        - models/${key}/calibration.json

  bundle:
    desc: Pack the regime with the lower calibrated validation NLL for prediction
    cmd: python -m stages.bundle
    deps:
      - data/prepared/dataset.json
      - data/prepared/train
      - data/prepared/val
      - data/features/probe/pool.npy
      - data/features/finetune/pool.npy
      - models/probe/model
      - models/probe/calibration.json
      - models/finetune/model
      - models/finetune/calibration.json
      - stages/bundle.py
      - calitune/calibration/familiarity.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/version.py
      - calitune/params/decision.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/base.py
      - calitune/records/bundle.py
      - calitune/records/calibration.py
      - calitune/records/card.py
      - calitune/records/dataset.py
      - calitune/records/familiarity.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/serving/bundle.py
    outs:
      - models/bundle

  evaluate:
    desc: Score both regimes, before and after calibration
    cmd: python -m stages.evaluate
    deps:
      - data/prepared/census.json
      - data/audit/audit.json
      - data/audit/copies.json
      - data/features/probe/test.npy
      - data/features/finetune/test.npy
      - data/logits/probe/val.npz
      - data/logits/probe/test.npz
      - data/logits/finetune/val.npz
      - data/logits/finetune/test.npz
      - models/probe/calibration.json
      - models/finetune/calibration.json
      - models/finetune/history.json
      - models/finetune/diagnosis.json
      - models/bundle
      - stages/evaluate.py
      - calitune/calibration/by_label.py
      - calitune/calibration/cautions.py
      - calitune/calibration/decisions.py
      - calitune/calibration/familiarity.py
      - calitune/calibration/shares.py
      - calitune/calibration/temperature.py
      - calitune/calibration/thresholds.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/text.py
      - calitune/core/version.py
      - calitune/evaluation
      - calitune/params/calibration.py
      - calitune/params/decision.py
      - calitune/params/file.py
      - calitune/params/schema.py
      - calitune/params/section.py
      - calitune/project/stage.py
      - calitune/records/audit.py
      - calitune/records/base.py
      - calitune/records/bundle.py
      - calitune/records/calibration.py
      - calitune/records/card.py
      - calitune/records/checks.py
      - calitune/records/dataset.py
      - calitune/records/diagnosis.py
      - calitune/records/evaluation.py
      - calitune/records/familiarity.py
      - calitune/records/features.py
      - calitune/records/findings.py
      - calitune/records/outputs.py
      - calitune/records/pool.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/records/training.py
      - calitune/reporting/metrics.py
      - calitune/reporting/tables.py
      - calitune/reporting/terminal.py
      - calitune/reporting/words.py
      - calitune/serving/bundle.py
    params:
      - calibration
    metrics:
      - metrics/summary.json:
          cache: false
    outs:
      - metrics/details.json:
          cache: false
      - metrics/findings.json:
          cache: false
      - metrics/plots/training.csv:
          cache: false
      - metrics/plots/reliability.csv:
          cache: false

  report:
    desc: Write the offline report
    cmd: python -m stages.report
    deps:
      - data/prepared/census.json
      - data/prepared/contact_sheet.jpg
      - data/prepared/train
      - data/prepared/val
      - data/prepared/test
      - data/audit/audit.json
      - data/logits/probe/heatmaps.npz
      - data/logits/finetune/heatmaps.npz
      - metrics/details.json
      - metrics/findings.json
      - models/probe/cost.json
      - models/finetune/cost.json
      - models/finetune/history.json
      - models/finetune/diagnosis.json
      - stages/report.py
      - calitune/core/errors.py
      - calitune/core/files.py
      - calitune/core/paths.py
      - calitune/core/progress.py
      - calitune/core/version.py
      - calitune/params
      - calitune/project/stage.py
      - calitune/records/audit.py
      - calitune/records/base.py
      - calitune/records/dataset.py
      - calitune/records/diagnosis.py
      - calitune/records/evaluation.py
      - calitune/records/findings.py
      - calitune/records/heatmaps.py
      - calitune/records/overlay.py
      - calitune/records/rows.py
      - calitune/records/split.py
      - calitune/records/task.py
      - calitune/records/training.py
      - calitune/reporting/charts.py
      - calitune/reporting/page.py
      - calitune/reporting/tables.py
      - calitune/reporting/templates
      - calitune/reporting/words.py
    params:
      # The whole file: the report shows it, and so a stray key always reaches the schema.
      - params.yaml:
    outs:
      - metrics/report.html

artifacts:
  classifier:
    path: models/bundle
    type: model
    desc: The calibrated classifier, with all that prediction needs

plots:
  - training loss:
      x: epoch
      y:
        metrics/plots/training.csv: [train_loss, val_loss]
  - training accuracy:
      x: epoch
      y:
        metrics/plots/training.csv: [train_accuracy, val_accuracy]
  - held-out reliability of the fine-tune:
      x: confidence
      y:
        metrics/plots/reliability.csv: accuracy
