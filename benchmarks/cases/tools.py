"""Our recipes and the tools that do the same jobs, from a model's directory to a new one."""

import json
import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import save_file

from benchmarks.cases.common import output_of
from benchmarks.checkpoints import builder, dense_layers, save_shards, weights
from benchmarks.measure import timed
from regiontensor.cli import main

RECIPES = {
    "FP8_BLOCK": ["quantize_fp8", "--set", "per=block", "--set", "format=compressed-tensors"],
    "FP8_DYNAMIC": ["quantize_fp8", "--set", "per=row"],
    "MXFP4A16": ["quantize_mxfp4"],
}
SHARES = {"a": 0.5, "b": 0.25, "c": 0.25}
"""With powers of two, the bits do not depend on whether a multiplication is fused with the addition after it."""


def _llama_parts(path):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 8000}
    config |= {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 4, "tie_word_embeddings": False}
    (path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 24, "num_key_value_heads": 8}))
    yield from dense_layers()
    ends = {f"{name}.weight": weights(8000, 3072) for name in ("model.embed_tokens", "lm_head")}
    yield ends | {"model.norm.weight": weights(3072)}


@builder
def llama(path):
    save_shards(_llama_parts(path), path)


@builder
def llamas(path):
    """Side by side, since the files of one directory are what a run finds in the page cache."""
    for model in SHARES:
        tensors = {name: tensor for part in _llama_parts(path) for name, tensor in part.items()}
        save_file(tensors, path / f"{model}.safetensors", {"format": "pt"})


def _directories(path, root):
    for model in SHARES:
        (directory := Path(root, model)).mkdir()
        (directory / "model.safetensors").symlink_to(path / f"{model}.safetensors")
        (directory / "config.json").symlink_to(path / "config.json")
        yield str(directory)


def _convert(source, output, *options):
    for module in "cli.convert", "recipes":
        import_module(f"regiontensor.{module}")
    with timed():
        assert main(["convert", str(source), str(output), "--no-sync", "--with", *options]) == 0
    return output


def quantising(scheme):
    return lambda path: _convert(path, output_of(path), *RECIPES[scheme])


def ptq(scheme):
    def run(path):
        os.environ["HF_HUB_OFFLINE"] = "1"
        from compressed_tensors.quantization import preset_name_to_scheme
        from llmcompressor import model_free_ptq

        settings = preset_name_to_scheme(scheme, ["Linear"])
        settings.weights.observer = "memoryless_minmax"  # for 4 bits its default searches for scales, for minutes
        with timed():
            model_free_ptq(path, output_of(path), settings, device="cpu")
        return output_of(path)

    return run


def merging(path):
    with TemporaryDirectory() as root:
        first, *others = _directories(path, root)
        settings = [f"--set=models={json.dumps(others)}", f"--set=weights={list(SHARES.values())}"]
        return _convert(first, output_of(path), "merge_models", *settings)


def mergekit(path):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers.models.llama.modeling_llama  # noqa: F401
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    with TemporaryDirectory() as root:
        shares = dict(zip(_directories(path, root), SHARES.values()))
        models = [{"model": model, "parameters": {"weight": share}} for model, share in shares.items()]
        job = MergeConfiguration.model_validate({"merge_method": "linear", "models": models})
        with timed():
            run_merge(job, str(output_of(path)), MergeOptions(write_model_card=False, copy_tokenizer=False, quiet=True))
    return output_of(path)
