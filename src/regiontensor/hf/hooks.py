"""Switches inside transformers that make its conversion loop fit for symbolic tensors."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers.utils.logging import set_tqdm_hook

from regiontensor.pauses import without_collection
from regiontensor.trace.factories import tracing

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_SWITCHES = threading.RLock()


@contextmanager
def symbolic_conversion() -> Iterator[None]:
    """Transformers converts weights in this thread, with no progress bar, and inside `tracing()`.

    Converters that fill a `torch.empty` need `tracing()`, but the model's construction and initialisation must make
    real tensors. The progress bar is the one public hook that wraps just the loop over the converters.
    """
    thread = threading.get_ident()

    def traced(items: Iterable[Any]) -> Iterator[Any]:
        with loop:
            loop.enter_context(tracing())
            yield from items

    def hook(factory: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if threading.get_ident() == thread and keywords.get("desc") in ("Loading weights", "Writing model shards"):
            return traced(*arguments)
        return previous(factory, arguments, keywords) if previous else factory(*arguments, **keywords)

    with _SWITCHES, without_collection(), ExitStack() as loop:
        previous, setting = set_tqdm_hook(hook), os.environ.get(_NO_THREADS)
        os.environ[_NO_THREADS] = "1"
        try:
            yield
        finally:
            set_tqdm_hook(previous)
            del os.environ[_NO_THREADS]
            if setting is not None:
                os.environ[_NO_THREADS] = setting
