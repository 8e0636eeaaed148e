"""`regiontensor recipes`: the functions that `--with` finds by name, and their settings."""

import inspect
from argparse import Namespace
from textwrap import indent

import regiontensor.recipes as recipes
from regiontensor.cli.functions import SUPPLIED, Function


def run(options: Namespace) -> int:
    for name in recipes.__all__:
        settings = [
            f"--set {key}={key.upper()}"
            if parameter.default is parameter.empty
            else f"[--set {key}={key.upper() if parameter.default is None else parameter.default}]"
            for key, parameter in Function(name).parameters.items()
            if key not in SUPPLIED
        ]
        print("--with", name, *settings)
        print(indent((inspect.getdoc(getattr(recipes, name)) or "").replace("\n\n", "\n"), "    "), end="\n\n")
    return 0
