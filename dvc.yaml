# Each stage lists its data, then its script and the folders of calitune that it uses.
# No stage that trains, fits or chooses depends on a held-out file.
stages:
  example:
    desc: Write scikit-learn's handwritten digits as class folders
    cmd: python -m stages.example
    deps: [stages/example.py, calitune/core, calitune/pipeline, calitune/dataset]
    outs: [data/example]

  prepare:
    desc: Split the images, and decode them once into one array file per split
    cmd: python -m stages.prepare
    deps: ["${data.source}", "${data.unlabelled}", corrections.csv,
           stages/prepare.py, calitune/core, calitune/pipeline, calitune/dataset]
    params: [data]
    outs: [data/prepared/train, data/prepared/val, data/prepared/test, data/prepared/unlabelled,
           data/prepared/dataset.json, data/prepared/manifest.csv, data/prepared/census.json,
           data/prepared/contact_sheet.jpg]

  probe:
    desc: Solve a linear head on the frozen backbone (the floor)
    cmd: python -m stages.probe
    deps: [data/prepared/train, data/prepared/val, data/prepared/unlabelled,
           data/prepared/dataset.json, weights,
           stages/probe.py, calitune/core, calitune/pipeline, calitune/network, calitune/probe]
    params: [seed, model]
    outs: [models/probe/model, models/probe/cost.json, data/features/probe/pool.npy,
           data/logits/probe/val.npz, data/audit/logits.npz, data/features/probe/guesses.npz,
           models/probe/self_training.json]

  audit:
    desc: Rank the training and validation labels by how wrong they look
    cmd: python -m stages.audit
    deps: [data/audit/logits.npz,
           stages/audit.py, calitune/core, calitune/pipeline, calitune/checks]
    outs: [data/audit/suspects.csv, data/audit/audit.json]

  finetune:
    desc: Train the backbone too (the ceiling)
    cmd: python -m stages.finetune
    deps: [data/prepared/train, data/prepared/val, data/prepared/dataset.json,
           models/probe/model, data/features/probe/pool.npy, data/logits/probe/val.npz,
           data/prepared/unlabelled, data/features/probe/guesses.npz,
           stages/finetune.py, calitune/core, calitune/pipeline, calitune/network, calitune/probe,
           calitune/finetune]
    params: [seed, finetune]
    outs: [models/finetune/model, models/finetune/history.json, models/finetune/cost.json,
           models/finetune/changes.json, data/features/finetune/pool.npy,
           data/features/finetune/folds.npy, data/logits/finetune/val.npz]

  diagnose:
    desc: Look for the ways in which a fine-tune fails without an error
    cmd: python -m stages.diagnose
    deps: [data/prepared/train, data/prepared/val, data/prepared/dataset.json,
           models/probe/model, data/features/probe/pool.npy, data/logits/probe/val.npz,
           models/finetune/model, data/features/finetune/pool.npy, data/logits/finetune/val.npz,
           models/finetune/history.json, models/finetune/changes.json, stages/diagnose.py, calitune]
    outs: [models/finetune/diagnosis.json]

  # A fine-tune of no epochs reuses the probe's results, so it runs after them.
  logits:
    foreach:
      probe: {after: data/prepared/dataset.json}
      finetune: {after: data/logits/probe/test.npz}
    do:
      desc: Dump uncalibrated held-out logits
      cmd: python -m stages.logits ${key}
      deps: ["${item.after}", data/prepared/test, "models/${key}/model",
             stages/logits.py, calitune/core, calitune/pipeline, calitune/network]
      outs: ["data/logits/${key}/test.npz", "data/logits/${key}/heatmaps.npz",
             "data/features/${key}/test.npy"]

  copies:
    desc: Find resized or recompressed copies of one picture in two splits
    cmd: python -m stages.copies
    deps: [data/prepared/train, data/prepared/val, data/prepared/test, data/prepared/dataset.json,
           data/features/probe/pool.npy, data/features/probe/test.npy,
           stages/copies.py, calitune/core, calitune/pipeline, calitune/dataset, calitune/checks]
    outs: [data/audit/copies.json]

  calibrate:
    foreach:
      probe: {after: data/prepared/dataset.json}
      finetune: {after: models/probe/calibration.json}
    do:
      desc: Fit the temperature and the decision thresholds on validation alone
      cmd: python -m stages.calibrate ${key}
      deps: ["${item.after}", "data/logits/${key}/val.npz",
             stages/calibrate.py, calitune/core, calitune/pipeline, calitune/calibration]
      params: [decision]
      outs: ["models/${key}/calibration.json"]

  bundle:
    desc: Pack the regime with the lower calibrated validation NLL for prediction
    cmd: python -m stages.bundle
    deps: [data/prepared/train, data/prepared/val, data/prepared/dataset.json,
           models/probe/model, models/probe/calibration.json, data/features/probe/pool.npy,
           models/finetune/model, models/finetune/calibration.json, data/features/finetune/pool.npy,
           data/features/finetune/folds.npy,
           stages/bundle.py, calitune/core, calitune/pipeline, calitune/calibration,
           calitune/version.py]
    outs: [models/bundle]

  evaluate:
    desc: Score both regimes, before and after calibration
    cmd: python -m stages.evaluate
    deps: [data/logits/probe/val.npz, data/logits/probe/test.npz, data/features/probe/test.npy,
           data/logits/finetune/val.npz, data/logits/finetune/test.npz,
           data/features/finetune/test.npy, models/probe/calibration.json,
           models/finetune/calibration.json, models/finetune/history.json, models/bundle,
           data/prepared/train, data/prepared/val, data/prepared/dataset.json,
           data/features/probe/pool.npy, data/features/finetune/pool.npy,
           data/features/finetune/folds.npy,
           data/prepared/census.json, data/audit/audit.json, data/audit/copies.json,
           models/probe/self_training.json, models/finetune/diagnosis.json,
           stages/evaluate.py, calitune]
    params: [calibration]
    metrics:
      - metrics/summary.json: {cache: false}
    outs:
      - metrics/details.json: {cache: false}
      - metrics/findings.json: {cache: false}
      - metrics/plots/training.csv: {cache: false}
      - metrics/plots/reliability.csv: {cache: false}

  report:
    desc: Write the offline report
    cmd: python -m stages.report
    deps: [metrics/details.json, metrics/findings.json, data/prepared/train, data/prepared/val,
           data/prepared/test, data/prepared/dataset.json, data/prepared/census.json,
           data/prepared/contact_sheet.jpg, data/audit/audit.json, data/logits/probe/heatmaps.npz,
           data/logits/finetune/heatmaps.npz, models/probe/cost.json, models/finetune/cost.json,
           models/finetune/history.json, models/finetune/diagnosis.json, stages/report.py, calitune]
    params:
      # The whole file: the report shows it, and so a stray key always reaches the schema.
      - params.yaml:
    outs: [metrics/report.html]

artifacts:
  classifier:
    path: models/bundle
    type: model
    desc: The calibrated classifier, with all that prediction needs

plots:
  - training loss: {x: epoch, y: {metrics/plots/training.csv: [train_loss, val_loss]}}
  - training accuracy: {x: epoch, y: {metrics/plots/training.csv: [train_accuracy, val_accuracy]}}
  - held-out reliability of the fine-tune:
      x: confidence
      y: {metrics/plots/reliability.csv: accuracy}
