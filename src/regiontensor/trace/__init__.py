"""`RegionTensor`, and the rules that give each torch operation its blocks."""

# Importing these registers the rules, which need the class and so cannot be imported by it.
from regiontensor.trace import dispatch, python_level, replay  # noqa: F401
