"""The public verbs: open and load, plan, save and invert."""
