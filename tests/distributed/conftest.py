import pytest
from entry_points import originals, write
from ranks import World


@pytest.fixture(scope="session")
def two():
    with World(2) as world:
        yield world


@pytest.fixture(scope="session")
def four():
    with World(4) as world:
        yield world


@pytest.fixture(params=["two", "four"])
def world(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("checkpoint"), originals())
