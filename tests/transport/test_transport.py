"""The client and the server, over each kind of socket that ranks use."""

import socket
import threading
from contextlib import closing
from typing import Any

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm.transport import sockets, wire
from transformer_lens_vllm.transport.client import Client
from transformer_lens_vllm.transport.rank_messages import CloseJob, ReadShard, ResetWeights
from transformer_lens_vllm.transport.server import Server

WEIGHTS = {"W": torch.arange(2.0**21).view(2, -1)}


@pytest.fixture(params=[None, "127.0.0.1"], ids=["unix", "tcp"])
def ends(request):
    hello = sockets.Hello(0, "commands")
    connected = []
    accepted = sockets.accept(1, request.param, lambda *where: connected.append(sockets.connect(*where, hello)))
    with closing(accepted[hello]) as ours, closing(connected[0]) as theirs:
        yield ours, theirs


def test_a_bad_request_fails_alone_and_the_server_ends_with_its_client(ends):
    ours, theirs = ends

    def read_shard(name):
        if name not in WEIGHTS:
            raise TimeoutError(f"no {name}")
        return WEIGHTS[name], 1, None

    server = Server({ReadShard: read_shard, CloseJob: lambda job: None})
    serving = threading.Thread(target=server.serve, args=(theirs,), daemon=True)
    serving.start()
    client = Client(ours)
    for request, error, message in [
        (ResetWeights(), NotImplementedError, "no request 'ResetWeights'"),
        (CloseJob("one"), ValueError, "Expected `int`"),
        # It is an OSError, and must not be taken for a broken connection.
        (ReadShard("V"), TimeoutError, "no V"),
    ]:
        with pytest.raises(error, match=message):
            client.ask(request)
    shard, axis, total = client.ask(ReadShard("W"))
    assert torch.equal(shard, WEIGHTS["W"]) and (axis, total) == (1, None)
    ours.close()
    serving.join(30)
    assert not serving.is_alive()


def test_a_server_that_has_gone_gives_a_connection_error(ends):
    ours, theirs = ends
    theirs.close()
    with pytest.raises(ConnectionError):
        Client(ours).ask(CloseJob(1))


@given(st.lists(st.integers(0, 5), max_size=3), st.sampled_from([torch.bfloat16, torch.float32, torch.int64]))
def test_tensors_cross_the_wire_in_pages_bit_for_bit(shape, dtype):
    tensor = (
        (100 * torch.randn(shape[::-1])).to(dtype).permute(*range(len(shape))[::-1])
        if shape
        else torch.ones((), dtype=dtype)
    )
    ours, theirs = map(sockets.SocketChannel, socket.socketpair())
    sender = threading.Thread(target=ours.send, args=({"rows": [tensor, None]},))
    with closing(ours), closing(theirs), pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "PAGE_BYTES", 7)
        sender.start()
        received, nothing = theirs.receive(Any)["rows"]
        sender.join()
    assert nothing is None and received.dtype == dtype and torch.equal(received, tensor)
