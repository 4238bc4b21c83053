"""From a user's files to packed stores: sources, decoding and splits. No torch."""
