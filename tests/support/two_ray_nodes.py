"""The program that test_ray runs inside its namespace."""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
from pathlib import Path

HEAD, OTHER = "127.0.0.2", "127.0.0.3"


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray runs only where there is nothing but loopback"
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up_and_running))


def let_ray_run_on_the_cpu():
    """vLLM refuses Ray on its CPU build, which has no Ray resource. Give it the nodes' made-up GPUs."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"


def start_node(address, *role):
    small = ["--num-cpus=1", "--num-gpus=1", "--object-store-memory=100000000", "--disable-usage-stats"]
    command = [Path(sys.executable).with_name("ray"), "start", *role, f"--node-ip-address={address}", *small]
    subprocess.run(command, env={**os.environ, "VLLM_HOST_IP": address}, check=True, stdout=subprocess.DEVNULL)


def main(model, *harvest_arguments):
    bring_loopback_up()
    os.environ.update(VLLM_HOST_IP=HEAD, GLOO_SOCKET_IFNAME="lo", VLLM_CPU_OMP_THREADS_BIND="nobind")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    start_node(HEAD, "--head", "--port=6379", "--include-dashboard=false")
    start_node(OTHER, f"--address={HEAD}:6379")

    command = [Path(sys.executable).with_name("tl-vllm"), "harvest", model, *harvest_arguments, "--replicas"]
    refused = subprocess.run([*command, "3"], capture_output=True, text=True)
    assert "room for 2 replicas" in refused.stderr, refused.stderr
    subprocess.run([*command, "2"], check=True)

    import ray
    import torch

    from transformer_lens_vllm import VLLMBridge, edits

    from . import assert_caches_close, assert_close, random_tokens, random_vector

    let_ray_run_on_the_cpu()
    setup = {"worker_process_setup_hook": "tests.support.two_ray_nodes.let_ray_run_on_the_cpu"}
    ray.init(f"{HEAD}:6379", _node_ip_address=HEAD, runtime_env=setup)
    hooks = [
        ("blocks.0.hook_mlp_out", edits.Add(random_vector(128))),
        ("blocks.3.attn.hook_z", lambda z, hook: z.flip(2)),
    ]
    tokens = random_tokens(8, 100)
    with (
        VLLMBridge.from_pretrained(model, pipeline_parallel_size=2, distributed_executor_backend="ray") as parallel,
        VLLMBridge.from_pretrained(model) as single,
    ):
        both = parallel, single
        assert parallel.coverage["blocks.3.hook_resid_post"] == (1,)
        # The second node's rows travel as pages.
        assert [rank.shares_memory for rank in parallel._context.backend.engine.runtime.loop.ranks] == [True, False]
        (logits, cache), (expected_logits, expected) = (each.run_with_cache(tokens, fwd_hooks=hooks) for each in both)
        assert_close(logits, expected_logits)
        assert_caches_close(cache, expected)
        options = {"do_sample": False, "return_cache": True, "fwd_hooks": hooks[:1]}
        (grown, cache), (expected_grown, expected) = (each.generate(tokens[:2, :5], 6, **options) for each in both)
        assert torch.equal(grown, expected_grown)
        assert_caches_close(cache, expected)
        assert torch.equal(parallel.W_O, single.W_O)
    print("two nodes agree with one rank")


if __name__ == "__main__":
    main(*sys.argv[1:])
