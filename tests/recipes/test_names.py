"""The command line finds recipes by name."""

import torch
from recipe_runs import read_config, store
from safetensors.torch import load_file

from regiontensor import recipes
from regiontensor.cli import main


def test_the_list(capsys):
    assert main(["recipes"]) == 0
    usages = [line for line in capsys.readouterr().out.splitlines() if line.startswith("--with")]
    assert [usage.split()[1] for usage in usages] == recipes.__all__
    assert "--with merge_lora --set adapter=ADAPTER" in usages
    assert "--with pad_vocabulary [--set multiple=128]" in usages


def test_an_unknown_name(capsys):
    store({"w": torch.ones(1)})
    assert main(["plan", "in", "--with", "quantise_fp8"]) == 2
    assert "no recipe quantise_fp8" in (message := capsys.readouterr().err) and "quantize_fp8" in message


def test_from_one_format_to_another():
    store({"layers.0.up_proj.weight": torch.ones(4, 32), "norm.weight": torch.ones(4)}, {"dtype": "float32"})
    assert main(["convert", "in", "fp8", "--with", "quantize_fp8"]) == 0
    assert main(["convert", "fp8", "out", "--with", "dequantize", "--with", "quantize_mxfp4"]) == 0
    assert read_config("out")["quantization_config"]["format"] == "mxfp4-pack-quantized"
    assert (load_file("out/model.safetensors")["layers.0.up_proj.weight_packed"] == 0x66).all()


def test_a_plan_gives_the_line_of_the_recipe(capsys):
    store({"wte.weight": torch.ones(5, 4)}, {"vocab_size": 5})
    assert main(["plan", "in", "--with", "pad_vocabulary"]) == 0
    assert "vocabulary.py:" in capsys.readouterr().out
