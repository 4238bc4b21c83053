"""What everything shares: errors, atomic files, paths, progress and tables. No torch."""
