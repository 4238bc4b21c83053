"""The frame around a stage: the schema of params.yaml as a whole, and running a script."""
