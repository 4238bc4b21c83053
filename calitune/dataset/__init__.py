"""From a user's files to one array per split: sources, decoding and splits. No torch."""
