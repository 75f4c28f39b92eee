"""`batch.mask`: rewrites a graph so that work done position by position skips the padding."""
