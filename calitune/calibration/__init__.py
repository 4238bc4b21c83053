"""Temperature, scores, intervals and decisions, on arrays. No torch and no files."""
