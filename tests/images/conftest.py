import pytest

from ..support.images import Oracle, save_family


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """A tiny checkpoint of the file's `FAMILY`."""
    return save_family(request.module.FAMILY, tmp_path_factory.mktemp(request.module.FAMILY))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)
