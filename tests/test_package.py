"""The package works as users install it: from a wheel or a git URL, away from the checkout, without its extras."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")


def call(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def pip(*arguments, cwd):
    call(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, cwd=cwd)


def requirements(distribution):
    """Those that apply here with no extra."""
    listed = map(Requirement, distribution.requires or ())
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


class Environment:
    """A new virtual environment. Distributions are linked in from ours, since torch is too large to fetch again."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": root}))

    def link(self, name):
        distribution = metadata.distribution(name)
        new = {file.parts[0] for file in distribution.files} - {"..", "__pycache__", *os.listdir(self.packages)}
        for entry in new:
            (self.packages / entry).symlink_to(distribution.locate_file(entry))
        for requirement in requirements(distribution) if new else ():
            self.link(requirement.name)

    def install(self, what):
        self.link("setuptools")
        options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
        pip("--python", self.python, "install", *options, what, cwd=self.root)
        [installed] = metadata.distributions(name="regiontensor", path=[str(self.packages)])
        for requirement in requirements(installed):
            self.link(requirement.name)
        return self

    def check_convert(self):
        weight = torch.arange(6.0).view(2, 3)
        save_file({"w": weight}, self.root / "in.safetensors")
        (self.root / "f.py").write_text(
            "import regiontensor\ndef convert(t):\n    print(regiontensor.__file__)\n    return {'t': t['w'].T * 2}"
        )
        done = call("bin/regiontensor", "convert", "in.safetensors", "out", "--with", "f.py:convert", cwd=self.root)
        assert done.stdout.startswith(str(self.packages))
        assert torch.equal(load_file(self.root / "out" / "model.safetensors")["t"], weight.T * 2)
        assert "--with quantize_fp8" in call("bin/regiontensor", "recipes", cwd=self.root).stdout
        assert (self.packages / "regiontensor" / "py.typed").is_file()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now, so that building leaves nothing in ours."""
    path = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], ["commit", "-m", "The working tree"]:
        call(*git, *command, cwd=path)
    return path


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    pip("wheel", "--no-deps", "--no-index", "--no-build-isolation", repository, cwd=wheels)
    return Environment(tmp_path_factory.mktemp("from wheel")).install(*wheels.glob("*.whl"))


def test_from_a_wheel(from_wheel):
    from_wheel.check_convert()


def test_from_a_git_url(repository, tmp_path):
    Environment(tmp_path).install(f"git+{repository.as_uri()}").check_convert()


def test_a_missing_extra_says_what_to_install(from_wheel):
    script = """
import regiontensor as rt
for use in (
    lambda: rt.hf.trace_pretrained,
    lambda: rt.open_checkpoint("http://127.0.0.1:9/model"),
    lambda: rt.testing.checkpoints(),
):
    try:
        use()
    except (ImportError, rt.CheckpointError) as error:
        print(error)
"""
    messages = call(from_wheel.python, "-c", script, cwd=from_wheel.root).stdout.splitlines()
    for message, extra in zip(messages, ["hf", "remote", "testing"], strict=True):
        assert f"regiontensor[{extra}]" in message and "pip install" in message
