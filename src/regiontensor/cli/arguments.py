"""The commands and their options. Nothing here may import torch, so that `--help` answers at once."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress

_SOURCE = "a weight file, an index, a directory or a URL"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="regiontensor", description="Convert, inspect and compare model checkpoints in bounded memory."
    )
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{name}: {summary}.", epilog=epilog)

    inspect = command("inspect", "list the names, shapes, dtypes, sizes and files of the tensors")
    inspect.add_argument("source", metavar="SRC", help=_SOURCE)
    inspect.add_argument("--json", action="store_true", help="print every tensor as JSON, with nothing folded")

    convert = command(
        "convert",
        "write a checkpoint as safetensors files, through your own torch code if you like",
        "Under `torchrun ... -m regiontensor convert`, the ranks divide the work.",
    )
    _add_conversion(convert)
    convert.add_argument("destination", metavar="DST", help="the directory to write")
    convert.add_argument("--max-shard-size", metavar="SIZE", help="data in one file (default: 5GB)")
    convert.add_argument("--overwrite", action="store_true", help="replace the checkpoint in DST, which may be SRC")
    convert.add_argument(
        "--no-sync", dest="sync", action="store_false", help="do not wait until new files would survive a power cut"
    )

    plan = command("plan", "show what loading a conversion would give, read and hold, without doing it")
    _add_conversion(plan)
    plan.add_argument(
        "--shard", type=_shard, metavar="RANK/RANKS", help="only this part of dimension 0, from 0/8 up to 7/8"
    )
    plan.add_argument("--html", metavar="FILE", help="write a page with a picture of each distinct layout")

    diff = command(
        "diff",
        "compare the names, shapes, dtypes, values and metadata of two checkpoints",
        "Exits with 0 if they match, 1 if they differ, and 2 on an error. With no tolerance, every bit must match. "
        "Configs are not compared, nor values in a torch.save file that are no tensors or arrays.",
    )
    diff.add_argument("first", metavar="A", help=_SOURCE)
    diff.add_argument("second", metavar="B", help=_SOURCE)
    diff.add_argument("--atol", type=_tolerance, help="accept |a - b| <= ATOL + RTOL * |b|")
    diff.add_argument("--rtol", type=_tolerance, help="see --atol")
    diff.add_argument("--ignore-dtypes", action="store_true", help="accept another dtype, if the values match")

    command("recipes", "list the conversions that --with finds by name, and their settings")
    return root


def _add_conversion(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SRC", help=_SOURCE)
    command.add_argument(
        "--with",
        dest="functions",
        action="append",
        default=[],
        metavar="RECIPE|FILE.py:FUNCTION",
        help="a name from `regiontensor recipes`, or your function from a dict of tensors to another; "
        "repeat it to chain several",
    )
    command.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        type=_setting,
        metavar="NAME=VALUE",
        help="a further argument of the function; a parameter named `config` gets config.json by itself",
    )
    command.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name.removeprefix("torch.")),
        choices=list(_DTYPES.values()),
        help="cast the floating-point results; integers and tensors stored wider than the rest stay, "
        "and quantised weights and overflow are errors",
    )


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not (name := name.replace("-", "_")).isidentifier():
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ArgumentTypeError(f"{text!r} is not RANK/RANKS. Ranks count from 0, so the last of eight is 7/8")
    return int(match[1]), int(match[2])


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a tolerance. Give zero or a positive number")
