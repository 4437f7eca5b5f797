"""What a server keeps between calls: autograd graphs, and edits of its weights."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.transport.messages import Done, Failure, TakeBack

from ..support import ROOT, assert_close, boot_oracle, random_tokens, random_vector, relative_error
from ..support.serving import running_server, wait_until

pytestmark = pytest.mark.slow
PRE, Z, POST = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_z", "blocks.3.hook_resid_post"
TOKENS = random_tokens(2, 6)
COUNTING = """
import gc, os, signal, threading, torch
def count(*_):
    graphs = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.grad_fn is not None]
    threads = [each for each in threading.enumerate() if each.name.endswith(("-pass", "-backward", "-call"))]
    os.write(1, b"held: %d\\n" % (len(graphs) + len(threads)))
signal.signal(signal.SIGRTMIN + 3, count)
gc.disable()
"""
CLIENT = """
import sys, time, torch
sys.modules["vllm"] = None
from transformer_lens_vllm import VLLMBridge
def wait(x, hook):
    print("waiting", flush=True)
    time.sleep(600)
bridge = VLLMBridge.connect(sys.argv[1], "one").requires_grad_(True)
loss, cache = bridge.run_with_cache(torch.ones(2, 6, dtype=torch.long), return_type="loss")
torch.autograd.grad(loss, cache["resid_pre", 2], retain_graph=True)
bridge(torch.ones(2, 6, dtype=torch.long), fwd_hooks=[(sys.argv[2], lambda x, hook: x * 2), (sys.argv[3], wait)])
"""


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--api-key", "one", "--api-key", "two", "--allow-weight-edits", "--max-graphs", 2, "--graph-timeout", 8]
    # Less than one edit of all the weights takes.
    with running_server(tiny("llama"), *flags, "--max-body-bytes", 200_000, before=COUNTING) as server:
        yield server


@pytest.fixture
def one(server):
    with VLLMBridge.connect(server.url, "one") as bridge:
        yield bridge
        bridge.reset_weights()


@pytest.fixture
def two(server):
    with VLLMBridge.connect(server.url, "two") as bridge:
        yield bridge


def n_held(server):
    """Tensors with a graph, and threads of calls. The server collects no garbage."""
    n_reports = server.log.count("held:")
    server.process.send_signal(signal.SIGRTMIN + 3)
    wait_until(lambda: server.log.count("held:") > n_reports)
    return int(re.findall(r"held: (\d+)", server.log)[-1])


def loss_and_vector(model, more_hooks=()):
    vector = torch.zeros(128, requires_grad=True)
    hooks = [(PRE, edits.Add(vector)), *more_hooks]
    return model.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss"), vector


def gradient_of(model, more_hooks=()):
    return torch.autograd.grad(*loss_and_vector(model, more_hooks))[0]


def test_graphs_count_against_their_key_until_they_are_dropped(server, one, two, llama_oracle):
    kept = [loss_and_vector(one) for _ in range(2)]
    with pytest.raises(RuntimeError, match="--max-graphs"):
        loss_and_vector(one)
    assert_close(gradient_of(two), gradient_of(llama_oracle))
    assert n_held(server)
    kept.clear()
    wait_until(lambda: not n_held(server), 5)
    assert_close(gradient_of(one), gradient_of(llama_oracle))


def test_the_server_makes_losses_and_scores_with_their_gradients(one, llama_oracle):
    vector = random_vector(128).requires_grad_()
    hooks = [(PRE, edits.Add(vector, 0.1))]
    weights = random_vector(2, 5, seed=1)
    expected = llama_oracle.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss", loss_per_token=True).cpu()
    losses = one.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss", loss_per_token=True)
    scores = one.score(TOKENS[:, :3], TOKENS[:, 3:], fwd_hooks=hooks)
    for ours, reference in [(losses, expected), (scores, -expected[:, 2:])]:
        assert_close(ours, reference)
        own = weights[:, : ours.shape[1]]
        assert_close(*(torch.autograd.grad(each, vector, own, retain_graph=True)[0] for each in (ours, reference)))
    assert not one._context.backend._kept, "the unembedding was fetched"


def test_a_second_derivative_of_the_servers_loss_is_refused_above_the_model_too(one):
    vector = torch.zeros(128, requires_grad=True)
    loss = one.run_with_hooks(TOKENS, fwd_hooks=[("unembed.hook_in", edits.Add(vector))], return_type="loss")
    (gradient,) = torch.autograd.grad(loss, vector, create_graph=True)
    with pytest.raises(NotImplementedError, match="Second derivatives"):
        gradient.square().sum().backward()


def test_a_graph_is_freed_after_its_time_or_with_its_bridge(server, one, two):
    late, closed = loss_and_vector(one), loss_and_vector(two)
    two.close()
    with pytest.raises(RuntimeError, match="closed"):
        torch.autograd.grad(*closed)
    wait_until(lambda: not n_held(server))
    with pytest.raises(TimeoutError, match="--graph-timeout"):
        torch.autograd.grad(*late)


def test_a_client_that_is_killed_leaves_no_graph(server):
    """It has one graph with a backward pass half done, and another whose pass waits in a hook."""
    command = [sys.executable, "-c", CLIENT, server.url, PRE, POST]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as client:
        try:
            assert client.stdout.readline() == "waiting\n"
            assert n_held(server) > 4
        finally:
            client.kill()
    wait_until(lambda: not n_held(server), 5)


def test_another_keys_gradients_run_inside_a_hook_of_either_pass(one, two, llama_oracle):
    found = []

    def wait(x, hook):
        with ThreadPoolExecutor(1) as thread:
            found.append(thread.submit(gradient_of, two).result(20))

    with one.hooks(bwd_hooks=[(Z, wait)]):
        found.append(gradient_of(one, [(Z, wait)]))
    assert len(found) == 3
    for gradient in found:
        assert_close(gradient, gradient_of(llama_oracle))


def test_a_gradient_that_does_not_fit_its_graph_is_refused_and_loses_nothing(one, llama_oracle):
    kept = loss_and_vector(one)
    (graph,) = one._context.backend._session._graphs
    for request in [(0, None, False), (2, None, False), (1, None, True), (1, torch.ones(3), False)]:
        graph.channel.send(TakeBack(*request))
        assert graph.channel.receive(Done | Failure).kind == "ValueError"
    assert_close(torch.autograd.grad(*kept)[0], gradient_of(llama_oracle))


def next_log_probs(server):
    request = {"prompt": TOKENS[0].tolist(), "max_tokens": 0, "echo": True, "logprobs": 0}
    return httpx.post(f"{server.url}/v1/completions", json=request, headers={"x-api-key": "two"}, timeout=60)


def test_an_edit_reaches_every_user_and_outlasts_its_bridge(server, two, tiny, llama_oracle, tmp_path):
    oracle, held = boot_oracle(tiny("llama")), two.W_out
    two.enable_compatibility_mode(no_processing=True)
    before = gradient_of(two)
    batches = two.iter_activations([TOKENS[0].tolist()] * 40, POST, batch_tokens=6)
    next(batches)
    with VLLMBridge.connect(server.url, "one") as editor:
        for model in (editor, oracle):
            model.W_U.data.mul_(2)
            for block in model.blocks:
                block.mlp.W_out.data.neg_()
        editor(TOKENS)
    with pytest.raises(RuntimeError, match="weights were"):
        list(batches)
    assert_close(two(TOKENS), oracle(TOKENS))
    assert_close(held, oracle.W_out)
    assert_close(gradient_of(two), gradient_of(oracle))
    scores = next_log_probs(server).json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert_close(torch.tensor(scores), oracle(TOKENS)[0, :-1].log_softmax(-1).gather(1, TOKENS[0, 1:, None])[:, 0])

    with pytest.warns(UserWarning, match="reset_weights"):
        restarted = VLLMBridge.connect(server.url, "one")
    restarted.harvest(TOKENS.tolist(), tmp_path, POST, verbose=False)
    assert "blocks.1.mlp.W_out: edited" in (tmp_path / "manifest.json").read_text()
    restarted.reset_weights()
    assert_close(gradient_of(two), before)
    assert_close(held, llama_oracle.W_out)


def test_another_bridge_follows_an_edit_in_compatibility_mode(one, two, tiny):
    oracle = boot_oracle(tiny("llama"))
    two.enable_compatibility_mode()
    held = two.blocks[1].mlp.W_in
    for model in (one, oracle):
        getattr(model.blocks[1].ln2, "w" if model is one else "weight").data.mul_(3)
    one(TOKENS)
    oracle.enable_compatibility_mode()
    assert_close(two(TOKENS), oracle(TOKENS))
    assert_close(held, oracle.blocks[1].mlp.W_in)


def test_a_bias_that_the_model_lacks_reaches_other_bridges_and_stops_other_routes(server, one, two, llama_oracle):
    bias = random_vector(128)
    one.blocks[1].mlp.b_out.data = bias
    expected = llama_oracle.run_with_hooks(TOKENS, [("blocks.1.hook_mlp_out", edits.Add(bias))])
    assert relative_error(expected, llama_oracle(TOKENS)) > 0.01
    for bridge in (one, two):
        assert_close(bridge(TOKENS), expected)
    reply = next_log_probs(server)
    assert reply.status_code == 422 and "b_out" in reply.text
    two.reset_weights()
    assert next_log_probs(server).status_code == 200 and not one(TOKENS).allclose(expected.detach(), atol=1e-2)


def test_an_idle_graph_does_not_delay_ctrl_c(server, two):
    """It ends this module's server."""
    kept = loss_and_vector(two)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 130
    with pytest.raises(RuntimeError, match="shut down"):
        torch.autograd.grad(*kept)
