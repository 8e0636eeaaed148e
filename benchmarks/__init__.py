"""regiontensor, its peers and the physical floor, side by side. Run `python -m benchmarks --help`."""
