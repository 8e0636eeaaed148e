from pathlib import Path

import pytest
from recipe_runs import status


@pytest.fixture(autouse=True)
def scratch(recipe_directory):
    """Each test here has a directory of its own."""


@pytest.fixture
def refused(capsys):
    def check(name, words, **settings):
        capsys.readouterr()
        assert status(name, **settings) == 2
        message = capsys.readouterr().err
        assert words in message and "Traceback" not in message
        assert not Path("out").exists()

    return check
