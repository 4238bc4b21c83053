"""One script for each stage of dvc.yaml. `calitune.fit` runs them too, in the same order."""

try:
    from calitune.project.pin import begin_stage
except ImportError as error:
    raise SystemExit(f"error: {error}. Activate the environment that has calitune.") from None

# Python runs this before any script's imports, which another release may not have.
begin_stage()
