"""Carrying over the tokenizer that was saved with an adapter."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from regiontensor.errors import CheckpointError
from regiontensor.recipes.lora_settings import MALFORMED

VOCABULARY_FILE = re.compile(r"(tokenizer|tekken|vocab)\.(json|txt)|merges\.txt|.+\.(model(\.v\d+)?|spm|tiktoken)")
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")


def take_tokenizer(directory: Path, files: dict[str, bytes]) -> None:
    """The adapter's tokenizer and chat template replace the base's, whose files could otherwise outrank them."""

    def is_tokenizer(name: str) -> bool:
        return name in TOKENIZER_FILES or bool(VOCABULARY_FILE.fullmatch(name))

    paths = [path for path in directory.iterdir() if is_tokenizer(path.name) or path.name in TEMPLATE_FILES]
    own = {path.name: path.read_bytes() for path in paths}
    stale = list(filter(is_tokenizer, files)) if any(map(VOCABULARY_FILE.fullmatch, own)) else []
    try:
        options: dict[str, Any] = msgspec.convert(json.loads(own.get("tokenizer_config.json", b"{}")), dict)
    except MALFORMED as error:
        raise CheckpointError(f"{directory / 'tokenizer_config.json'} is malformed: {error}.") from None
    if named := sorted(directory.glob("additional_chat_templates/*.jinja")):  # Only files can be handed over.
        templates = {"default": own.pop("chat_template.jinja", None)} | {path.stem: path.read_bytes() for path in named}
        options["chat_template"] = [{"name": key, "template": text.decode()} for key, text in templates.items() if text]
        own["tokenizer_config.json"] = json.dumps(options, indent=2).encode()
    if options.get("chat_template") or own.keys() & TEMPLATE_FILES:
        stale += files.keys() & TEMPLATE_FILES
        if isinstance(options.get("chat_template"), str) and files.keys() & TEMPLATE_FILES:
            own.setdefault("chat_template.jinja", options["chat_template"].encode())  # Processors look only there.
    for name in stale:
        del files[name]
    files.update(own)
