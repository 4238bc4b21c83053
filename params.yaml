seed: 0                    # seeds training; never changes the splits

data:
  source: data/example     # a folder of images, or an .npz file
  unlabelled: data/unlabelled  # a folder of images without labels, to label and to learn from
  table: null              # null for class folders, or a label table inside the source, or a list of them
  layout: auto             # what the levels of folders are, such as split/class or group/class
  exclude: []              # folders or files to leave out, such as [masks, '*_old.png']
  path_column: path        # the table's column of file names or ids
  label_column: label      # the table's column of classes
  label_columns: null      # or the table's columns of 0 and 1, one per class, such as [MEL, NV]
  label_separator: null    # the text between several labels in one cell, such as '|'
  unknown_labels: left_out # what -1 or a blank means in a label's column: left_out, absent or present
  task: auto               # single or multi; auto is multi-label if any image has several labels
  split_column: split      # the table's column of train, val or test; without one, calitune splits
  group_column: null       # the table's column of patients or scenes, which never span two splits
  group_by: auto           # related images stay together: auto finds them; none; or a regular expression on ids
  subgroup_columns: []     # the table's columns to report results by, such as [site, sex]
  class_names: null        # names for classes that are numbered from 0, such as [benign, malignant]
  image_size: auto         # a square's side, or [height, width]; auto is the images' own size, but at least 64
  keep_shape: true         # image_size: auto keeps the images' proportions if they share them; false is square
  max_auto_size: 224       # image_size: auto has at most this square's area; time grows with the area
  fit: squash              # how an image gets that shape: squash, pad or crop
  bands: null              # of files with many bands, the one or three to use, such as [4, 3, 2]
  window: auto             # above 8 bits: [low, high] become black and white; auto takes percentiles
  val_fraction: 0.15       # proportion for validation, where calitune splits
  test_fraction: 0.2       # proportion held out, where calitune splits
  split_seed: 0            # seeds only the splits and the folds
  split_by: picture        # a hash of the picture, or of the file's content, keeps the held-out set; name is exact
  held_out: stable         # stable follows split_by; exact splits each class by name; val uses your val split
  folds: auto              # cross-validate in this many folds, or 0; auto is 3 with under 200 validation images
  skip_unreadable: false   # true leaves out broken files and counts them; false stops on them

model:
  backbone: timm:resnet18.a1_in1k  # timm:NAME, torchvision:NAME or hf:NAME
  weights: pretrained      # pretrained, random, or a local path such as weights/mine.safetensors
  revision: null           # a commit, tag or branch of the backbone on the Hugging Face Hub; null is its latest
  features: auto           # the head reads the last backbone stage or all; auto is the better on validation
  pooling: auto            # over space: mean, or mean_max for small defects; auto is the better on validation
  self_training: auto      # also train on pseudo-labels of unlabelled images; auto does if validation improves

finetune:
  epochs: auto             # passes over the training images; 0 leaves the probe as it is
  base_lr: auto            # the head's peak learning rate
  decay: auto              # multiplies the learning rate at each level down from the head
  lr_scheme: auto          # what a level is: stage or layer; or table, for fixed ratios
  bn_policy: auto          # train, frozen_stats, frozen or groupnorm
  freeze_stages: 0         # backbone stages that stay frozen, from the stem up
  unfreeze: all            # all at once, or progressive from the top
  optimizer: adamw         # adamw, or sgd with Nesterov momentum
  weight_decay: auto       # on weight matrices; biases and norm layers get none
  warmup: 0.1              # proportion of the steps over which the learning rate rises
  batch_size: auto         # images per step, over all processes
  clip_gradients: true     # scale each step's gradient down to a norm of 1
  label_smoothing: auto    # proportion of each label spread over all classes
  head: linear             # linear, or mlp for a hidden layer with dropout
  head_init: probe         # start the head from the probe's, or at random
  head_width: 512          # hidden units of the mlp head
  head_dropout: 0.2        # dropout of the mlp head
  flips: auto              # none, mirror or all; auto keeps those that are safe for every class
  shift: auto              # largest random shift, as a proportion of the image's side
  augment: []              # torchvision transforms, such as [TrivialAugmentWide, {ColorJitter: {brightness: 0.2}}]
  precision: auto          # of training's arithmetic: float32, or bfloat16 where it is faster
  deterministic: true      # false lets a GPU pick faster kernels whose results vary

calibration:
  bins: 15                 # bins of the ECE and of the reliability diagrams
  resamples: 1000          # bootstrap resamples behind each interval

decision:
  rule: most_probable      # what a predicted label is: most_probable, balanced or sensitivity
  target_accuracy: 0.95    # accuracy wanted on the images that are not referred to a person
  max_missed: auto         # proportion of a class that may get another label unreferred; auto is 1 - target_accuracy
  max_referred: null       # proportion of images that a person can look at, which overrules both; null is no limit
  min_confidence: 0        # refer an image below this confidence, whatever threshold validation gives
  coverage: 0.9            # proportion of prediction sets that should hold the true class
  target_sensitivity: 0.95 # for binary or multi-label tasks: the recall wanted
  positive_class: null     # for two classes: the positive one; null takes the rarer
  unfamiliar_share: 0.02   # proportion of ordinary images to refer as out of distribution; 0 is off
