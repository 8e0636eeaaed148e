"""Load and save transformers models, by running transformers' own conversion rules on symbolic tensors."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"regiontensor.hf needs {error.name}, which is not installed. Run `pip install 'regiontensor[hf]'`.",
        name=error.name,
    ) from None

from regiontensor.hf.loading import from_pretrained, trace_pretrained
from regiontensor.hf.saving import save_pretrained

__all__ = ["from_pretrained", "save_pretrained", "trace_pretrained"]
