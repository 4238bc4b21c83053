# No stage that trains, fits or chooses depends on a held-out file.
stages:
  example:
    desc: Write scikit-learn's handwritten digits as class folders
    cmd: python -m stages.example
    deps:
      - stages/example.py
      - calitune/core
      - calitune/params.py
      - calitune/dataset/public.py
    outs:
      - data/example

  prepare:
    desc: Split the images, and decode them once into a store a split
    cmd: python -m stages.prepare
    deps:
      - ${data.source}
      - stages/prepare.py
      - calitune/core
      - calitune/params.py
      - calitune/dataset
    params:
      - data
    outs:
      - data/prepared/manifest.csv
      - data/prepared/dataset.json
      - data/prepared/census.json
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
      - calitune/core
      - calitune/params.py
      - calitune/dataset/store.py
      - calitune/network
      - calitune/training/augment.py
      - calitune/training/cost.py
      - calitune/training/probe.py
    params:
      - seed
      - model
    outs:
      - models/probe/model
      - models/probe/validation.json
      - models/probe/cost.json

  finetune:
    desc: Train the backbone too (the ceiling), and diagnose the result
    cmd: python -m stages.finetune
    deps:
      - data/prepared/train
      - data/prepared/val
      - models/probe/model
      - models/probe/validation.json
      - stages/finetune.py
      - calitune/core
      - calitune/params.py
      - calitune/dataset/store.py
      - calitune/network
      - calitune/training
    params:
      - seed
      - finetune
    outs:
      - models/finetune/model
      - models/finetune/history.json
      - models/finetune/diagnosis.json
      - models/finetune/cost.json

  logits:
    foreach: [probe, finetune]
    do:
      desc: Dump uncalibrated validation and held-out logits
      cmd: python -m stages.logits ${item}
      deps:
        - data/prepared/val
        - data/prepared/test
        - models/${item}/model
        - stages/logits.py
        - calitune/core
        - calitune/params.py
        - calitune/dataset/store.py
        - calitune/network
      outs:
        - data/logits/${item}/val.npz
        - data/logits/${item}/test.npz

  calibrate:
    foreach: [probe, finetune]
    do:
      desc: Fit the temperature and the decision thresholds on validation alone
      cmd: python -m stages.calibrate ${item}
      deps:
        - data/logits/${item}/val.npz
        - stages/calibrate.py
        - calitune/core
        - calitune/params.py
        - calitune/calibration
      params:
        - decision
      outs:
        - models/${item}/calibration.json

  bundle:
    desc: Pack the regime with the lower calibrated validation NLL for prediction
    cmd: python -m stages.bundle
    deps:
      - data/prepared/dataset.json
      - models/probe/model
      - models/probe/calibration.json
      - models/finetune/model
      - models/finetune/calibration.json
      - stages/bundle.py
      - calitune/core
      - calitune/params.py
      - calitune/calibration
      - calitune/dataset/store.py
      - calitune/network/card.py
      - calitune/serving/bundle.py
    outs:
      - models/bundle

  evaluate:
    desc: Score both regimes, before and after calibration
    cmd: python -m stages.evaluate
    deps:
      - data/prepared/census.json
      - data/logits/probe/val.npz
      - data/logits/probe/test.npz
      - data/logits/finetune/val.npz
      - data/logits/finetune/test.npz
      - models/probe/calibration.json
      - models/finetune/calibration.json
      - models/finetune/history.json
      - models/finetune/diagnosis.json
      - stages/evaluate.py
      - calitune/core
      - calitune/params.py
      - calitune/calibration
      - calitune/reporting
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
      - data/prepared/test
      - metrics/details.json
      - metrics/findings.json
      - models/probe/cost.json
      - models/finetune/cost.json
      - models/finetune/history.json
      - models/finetune/diagnosis.json
      - stages/report.py
      - calitune/core
      - calitune/params.py
      - calitune/calibration
      - calitune/dataset/store.py
      - calitune/reporting
    params:
      # The whole file: the report shows it, and so a stray key always reaches the schema.
      - params.yaml:
    outs:
      - metrics/report.html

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
