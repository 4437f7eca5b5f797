"""Work and memory grow with the job. Calls are counted and allocations measured; nothing is timed."""

import asyncio
import threading
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, random_tokens, random_vector

PRE, PATTERN, RESULT = "blocks.0.hook_resid_pre", "blocks.1.attn.hook_pattern", "blocks.1.attn.hook_result"


@pytest.fixture(scope="module")
def counted(tiny):
    """A bridge whose steps are small, and the number of calls that its thread has made of our own functions."""
    calls = Counter()

    def count(frame, event, argument):
        if event == "call" and "transformer_lens_vllm" in frame.f_code.co_filename:
            calls["ours"] += 1

    threading.setprofile(count)
    try:
        bridge = VLLMBridge.from_pretrained(tiny("gpt2"), max_num_seqs=8, enforce_eager=True)
    finally:
        threading.setprofile(None)
    with bridge:
        yield bridge, calls


def a_value_for_each_prompt(bridge, n):
    values = random_vector(n, 1, 128)
    options = {"names_filter": PRE, "return_type": None, "fwd_hooks": [(PRE, edits.Set(values))]}
    assert_close(bridge.run_with_cache(random_tokens(n, 1), **options)[1][PRE], values)


def async_calls(bridge, n):
    """A hook holds the engine until all of them wait."""
    all_wait = threading.Event()

    def hold(x, hook):
        assert all_wait.wait(120)

    async def run_all():
        calls = [bridge.arun_with_cache([5], names_filter=PRE, fwd_hooks=[(PRE, hold)])]
        calls += [bridge.arun_with_cache(row, names_filter=PRE, return_type=None) for row in random_tokens(n, 1)]
        results = asyncio.gather(*calls)
        await asyncio.sleep(0)
        all_wait.set()
        return await results

    assert len(asyncio.run(run_all())) == n + 1


@pytest.mark.parametrize("work", [a_value_for_each_prompt, async_calls])
def test_ten_times_the_prompts_are_ten_times_the_work(counted, work):
    bridge, calls = counted
    counts = []
    for n in (160, 1600):
        calls.clear()
        work(bridge, n)
        counts.append(calls["ours"])
    assert 0 < counts[1] < 13 * counts[0]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.size = max(self.size, result.numel())
        return result


def largest_tensor_in_attention(run):
    """A dispatch mode holds on one thread, so torch's global module hooks enter it on the engine's."""
    mode, hooks = LargestTensor(), torch.nn.modules.module

    def enter(module, args):
        if type(module).__name__ == "LlamaAttention":
            mode.__enter__()

    def leave(module, args, output):
        if type(module).__name__ == "LlamaAttention":
            mode.__exit__(None, None, None)

    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        return run(), mode.size


@pytest.mark.parametrize("site", [PATTERN, RESULT])
@pytest.mark.parametrize("pos_slice", [[-1], [0, 200, 201, -1]], ids=str)
def test_a_few_rows_of_a_large_hook_need_little_memory(llama, site, pos_slice):
    tokens, edit = random_tokens(1, 500), edits.Scale(0.5, positions=[-1, 3])
    llama.set_use_attn_result(True)
    with llama.hooks(fwd_hooks=[(site, edit)]):
        logits, whole = llama.run_with_cache(tokens, names_filter=site)
        (own_logits, cache), size = largest_tensor_in_attention(
            lambda: llama.run_with_cache(tokens, names_filter=site, pos_slice=pos_slice)
        )
    assert_close(cache[site], whole[site][:, :, pos_slice] if site == PATTERN else whole[site][:, pos_slice])
    assert_close(own_logits, logits)
    assert 0 < size < whole[site].numel()
