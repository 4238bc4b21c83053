"""One script a stage of dvc.yaml: load, one call, save."""

try:
    from calitune.project.pin import begin_stage
except ImportError as error:
    raise SystemExit(f"error: {error}. Activate the environment that has calitune.") from None

# Python runs this before any script's imports, which another release may not have.
begin_stage()
