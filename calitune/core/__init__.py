"""What every stage shares: errors, atomic files, paths, findings and logits. No torch."""
