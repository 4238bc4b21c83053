"""One script for each stage of dvc.yaml. Users' projects and `calitune.fit` run them too."""
