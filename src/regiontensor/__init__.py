"""Convert and load model checkpoints with unchanged torch code."""
