"""What held-out data shows: scores, intervals and verdicts. No torch and no files."""
