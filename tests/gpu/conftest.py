import pytest

from ..support.gpu_engines import ENGINES, boot


@pytest.fixture(scope="module", params=ENGINES)
def bridge(request, tiny):
    with boot(tiny("llama"), request.param) as booted:
        yield booted
