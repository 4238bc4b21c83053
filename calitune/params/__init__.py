"""The typed schema of params.yaml. A module a section, so that a stage depends on its own alone."""
