"""Where each element of a tensor comes from: sources, expressions and blocks."""
