"""The user's function: finding it, giving it its arguments, and checking what it returns."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from pathlib import Path
from typing import Any

import msgspec
import torch

from regiontensor.cli.failures import UsageError, users_code
from regiontensor.cli.modules import run_file
from regiontensor.trace.factories import tracing

SUPPLIED = ("config", "companion_files")
"""The parameters that get their values by their names alone."""

_PLAIN = {kind.__name__: kind for kind in (bool, int, float, str)}
_LISTS = {str(kind): kind for kind in (list[int], list[float], list[str])}
_OPTIONAL = re.compile(r"(?:typing\.)?Optional\[(.+)\]|(.+) \| None")
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Function:
    """One `--with FILE.py:FUNCTION` or `--with RECIPE`."""

    def __init__(self, reference: str) -> None:
        self.name, self._function = _find(reference)
        parameters = list(inspect.signature(self._function).parameters.values())
        if not parameters:
            raise UsageError(f"{self.name} takes no arguments. Give it one for the dict of tensors.")
        self.opens_source = parameters[0].name == "source_path"
        """Whether it takes SRC itself, and opens what it needs."""
        self.parameters = {parameter.name: parameter for parameter in parameters[1:] if parameter.kind in _BY_NAME}

    def __call__(
        self, first: object, supplied: Mapping[str, object], settings: Mapping[str, str]
    ) -> dict[str, torch.Tensor]:
        """`supplied` is what parameters get by their names alone."""
        keywords = {}
        for name, parameter in self.parameters.items():
            if name in settings:
                keywords[name] = _parse(settings[name], parameter)
            elif supplied.get(name) is not None:
                keywords[name] = supplied[name]
            elif parameter.default is Parameter.empty:
                raise UsageError(
                    f"{self.name} takes `config`, but there is no config.json. Give SRC as a directory that has one."
                    if name == "config"
                    else f"{self.name} needs a value for `{name}`. Give it with --set {name}=VALUE."
                )
        with users_code(), tracing():
            result = self._function(first, **keywords)
        if not isinstance(result, Mapping):
            raise UsageError(f"{self.name} returned {type(result).__name__}. Make it return a dict of tensors.")
        for key, value in result.items():
            if not isinstance(key, str) or not isinstance(value, torch.Tensor):
                kind = "dict" if isinstance(value, dict) else type(value).__name__
                raise UsageError(
                    f"{self.name} returned {kind} under the key {key!r}. "
                    "Make it return a flat dict from strings to tensors."
                )
        return dict(result)


def _find(reference: str) -> tuple[str, Callable[..., Any]]:
    if reference.isidentifier():
        import regiontensor.recipes as recipes

        if reference in recipes.__all__:
            return reference, getattr(recipes, reference)
        if not os.path.isfile(reference):
            raise UsageError(f"There is no recipe {reference}. Give FILE.py:FUNCTION, or {', '.join(recipes.__all__)}.")
    path, _, name = reference.rpartition(":")
    if not path or not name.isidentifier():
        path, name = reference, "convert"
    module = run_file(os.path.expanduser(path))
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise UsageError(
            f"{path} has no function {name!r}. It defines {', '.join(own) or 'none'}. Give FILE.py:FUNCTION."
        )
    return f"{path}:{name}", function


def _parse(text: str, parameter: Parameter) -> Any:
    """As the plain type or list of the parameter's annotation or default. Failing that, as JSON, or else as text."""
    annotation = parameter.annotation.__name__ if type(parameter.annotation) is type else str(parameter.annotation)
    # As text, since that is all there is under `from __future__ import annotations`.
    if optional := _OPTIONAL.fullmatch(annotation):
        if text == "None":
            return None
        annotation = optional[1] or optional[2]
    if re.fullmatch(r"[\w.]*Path", annotation) or isinstance(parameter.default, Path):
        return Path(text)
    kind: Any = _PLAIN.get(annotation) or _PLAIN.get(type(parameter.default).__name__)
    if is_list := annotation in _LISTS and not text.startswith("["):
        kind = _LISTS[annotation]
    if kind is None:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
        return text
    try:
        return msgspec.convert(text.split(",") if is_list else text, kind, strict=False)
    except msgspec.ValidationError:
        expected = annotation if is_list else kind.__name__
        raise UsageError(f"--set {parameter.name}={text}: `{parameter.name}` must be {expected}.") from None
