"""Switches inside transformers that make its conversion loop fit for symbolic tensors."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from transformers.utils.logging import set_tqdm_hook

from regiontensor.trace.factories import tracing

_ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    # `accelerate launch` sets it, and then only the first rank of a host initialises anything.
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "0",
}
_SWITCHES = threading.RLock()


@contextmanager
def instead_of_progress_bar(title: str, wrap: Callable[[Iterable[Any]], Iterable[Any]]) -> Iterator[None]:
    """In this thread, the loop of transformers whose progress bar has `title` runs over `wrap(items)`."""
    thread = threading.get_ident()

    def hook(factory: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if threading.get_ident() == thread and keywords.get("desc") == title:
            return wrap(*arguments)
        return previous(factory, arguments, keywords) if previous else factory(*arguments, **keywords)

    with _SWITCHES:
        previous = set_tqdm_hook(hook)
        try:
            yield
        finally:
            set_tqdm_hook(previous)


@contextmanager
def symbolic_conversion() -> Iterator[None]:
    """Transformers converts weights in this thread, with no progress bar, and inside `tracing()`.

    Converters that fill a `torch.empty` need `tracing()`, but the model's construction and initialisation must make
    real tensors. The progress bar is the one public hook that wraps just the loop over the converters.
    """
    converted = False

    def traced(items: Iterable[Any]) -> Iterator[Any]:
        nonlocal converted
        with loop:
            loop.enter_context(tracing())
            yield from items
        converted = True

    with instead_of_progress_bar("Loading weights", traced), _environment(_ENVIRONMENT), ExitStack() as loop:
        yield
    if not converted:
        raise RuntimeError(
            f"Transformers {transformers.__version__} did not run the loading loop that regiontensor.hf traces: this "
            "release has changed it, or the class or DeepSpeed ZeRO-3 loads weights in another way. Upgrade "
            "regiontensor, install transformers 5.27, or use transformers' own from_pretrained."
        )


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(previous)
