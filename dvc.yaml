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
           stages/prepare.py, calitune/core, calitune/pipeline, calitune/dataset,
           calitune/migrations/answers.py]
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
    outs: [models/probe/model, models/probe/cost.json, models/probe/self_training.json,
           data/logits/probe/val.npz, data/features/probe/pool.npy,
           data/features/probe/guesses.npz, data/audit/logits.npz]

  finetune:
    desc: Train the backbone too (the ceiling)
    cmd: python -m stages.finetune
    deps: [data/prepared/train, data/prepared/val, data/prepared/unlabelled,
           data/prepared/dataset.json, models/probe/model, data/logits/probe/val.npz,
           data/features/probe/pool.npy, data/features/probe/guesses.npz,
           stages/finetune.py, calitune/core, calitune/pipeline, calitune/network, calitune/probe,
           calitune/finetune]
    params: [seed, finetune]
    outs: [models/finetune/model, models/finetune/cost.json, models/finetune/history.json,
           models/finetune/changes.json, data/logits/finetune/val.npz,
           data/features/finetune/pool.npy, data/features/finetune/folds.npy]

  logits:
    desc: Dump both models' uncalibrated held-out logits
    cmd: python -m stages.logits
    deps: [data/prepared/test, models/probe/model, models/finetune/model,
           models/finetune/history.json,
           stages/logits.py, calitune/core, calitune/pipeline, calitune/network]
    outs: [data/logits/probe/test.npz, data/logits/probe/heatmaps.npz, data/features/probe/test.npy,
           data/logits/finetune/test.npz, data/logits/finetune/heatmaps.npz,
           data/features/finetune/test.npy]

  calibrate:
    desc: Fit the temperature and thresholds on validation alone, and bundle the model that ships
    cmd: python -m stages.calibrate
    deps: [data/prepared/train, data/prepared/val, data/prepared/dataset.json, models/probe/model,
           data/logits/probe/val.npz, data/features/probe/pool.npy, models/finetune/model,
           data/logits/finetune/val.npz, data/features/finetune/pool.npy,
           data/features/finetune/folds.npy, data/prepared/unlabelled,
           data/features/probe/guesses.npz, stages/calibrate.py, calitune]
    params: [decision]
    outs: [models/probe/calibration.json, models/finetune/calibration.json, models/bundle]

  evaluate:
    desc: Check the labels and the fine-tune, and score both models before and after calibration
    cmd: python -m stages.evaluate
    deps: [data/prepared/train, data/prepared/val, data/prepared/test, data/prepared/dataset.json,
           data/prepared/census.json, data/audit/logits.npz, models/bundle, models/probe/model,
           models/probe/calibration.json, models/probe/self_training.json, models/finetune/model,
           models/finetune/calibration.json, models/finetune/history.json,
           models/finetune/changes.json, data/logits/probe/val.npz, data/logits/probe/test.npz,
           data/logits/finetune/val.npz, data/logits/finetune/test.npz,
           data/features/probe/pool.npy, data/features/probe/test.npy,
           data/features/finetune/pool.npy, data/features/finetune/test.npy,
           data/features/finetune/folds.npy, stages/evaluate.py, calitune]
    params: [calibration]
    metrics: [metrics/summary.json: {cache: false}]
    outs: [metrics/details.json: {cache: false}, metrics/findings.json: {cache: false},
           metrics/plots/training.csv: {cache: false}, data/audit/suspects.csv,
           metrics/plots/reliability.csv: {cache: false}, data/audit/audit.json,
           data/audit/copies.json, data/audit/facts.json, models/finetune/diagnosis.json,
           data/predictions.csv, metrics/images.csv: {cache: false}]
    plots:
      - metrics/plots/confusion.csv: {cache: false, template: confusion, x: predicted, y: actual}
      - metrics/plots/coverage.csv: {cache: false, x: decided, y: accuracy}

  report:
    desc: Write the offline report
    cmd: python -m stages.report
    deps: [metrics/details.json, data/audit/facts.json, data/audit/audit.json, data/prepared/train,
           data/prepared/val, data/prepared/test, data/prepared/dataset.json,
           data/prepared/census.json, data/prepared/contact_sheet.jpg, models/probe/cost.json,
           models/finetune/cost.json, models/finetune/history.json, models/finetune/diagnosis.json,
           data/logits/probe/heatmaps.npz, data/logits/finetune/heatmaps.npz,
           models/bundle, stages/report.py, calitune]
    params: [params.yaml: null]  # all of it: the report shows it, and a stray key is refused
    outs: [metrics/report.html]

artifacts:
  classifier: {path: models/bundle, type: model, desc: The calibrated classifier}

plots:
  - training loss: {x: epoch, y: {metrics/plots/training.csv: [train_loss, val_loss]}}
  - training accuracy: {x: epoch, y: {metrics/plots/training.csv: [train_accuracy, val_accuracy]}}
  - held-out reliability of the fine-tune:
      {x: confidence, y: {metrics/plots/reliability.csv: accuracy}}
