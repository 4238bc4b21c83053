"""What validation fits: the temperature and the thresholds. No torch, and no files."""
