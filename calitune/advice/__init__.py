"""Reading a run, and choosing the next: the diagnosis, `plan`, `inspect` and their kin."""
