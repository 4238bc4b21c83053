"""One script a stage of dvc.yaml: read parameters, call the library, write files."""
