"""Related images: several pictures of one subject, which must share a split and a fold."""
