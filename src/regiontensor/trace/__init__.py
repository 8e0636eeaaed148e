"""`RegionTensor`, and the rules that give each torch operation its blocks."""
