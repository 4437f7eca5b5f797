"""Python hooks."""

import copy
import threading

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_caches_close, assert_close, random_tokens, random_vector
from ..support.failing_hooks import assert_failing_hooks_lose_nothing

PRE, Z, POST = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_z", "blocks.3.hook_resid_post"
VECTOR = random_vector(128)


def steer(x, hook):
    return x + VECTOR.to(x)


def test_a_hook_sees_the_whole_padded_batch_once_on_the_callers_thread(llama):
    texts, seen = ["w5", "w6 w7 w8", "w9 w10"], []

    def record(x, hook):
        hook.ctx["calls"] = hook.ctx.get("calls", 0) + 1
        seen.append((hook.name, hook.layer(), threading.current_thread(), x))

    names = ["blocks.1.hook_in", "blocks.1.ln1.hook_scale", "blocks.2.attn.hook_pattern"]
    llama.run_with_hooks(texts, fwd_hooks=[(name, record) for name in names], padding_side="left")
    cache = llama.run_with_cache(texts, padding_side="left")[1]
    here = threading.current_thread()
    assert [each[:3] for each in seen] == [(names[0], 1, here), (names[1], 1, here), (names[2], 2, here)]
    for name, _, _, x in seen:
        assert_close(x, cache[name], 1e-5)
        assert llama.hook_dict[name].ctx == {"calls": 1}
    llama.reset_hooks()
    assert llama.hook_dict[names[0]].ctx == {}


def test_attaching_ordering_and_removing(llama):
    calls = []

    def note(label):
        return lambda x, hook: calls.append(label)

    def run(**options):
        calls.clear()
        llama.run_with_hooks("w5", **options)
        return "".join(calls)

    llama.add_hook("blocks.1.hook_in", note("a"))
    llama.add_perma_hook(PRE, note("p"))
    llama.add_hook(PRE, note("f"), prepend=True)
    llama.blocks[2].attn.hook_z.add_hook(note("z"))
    with llama.hooks(fwd_hooks=[(lambda name: name.endswith("hook_embed"), note("e"))]):
        assert run(fwd_hooks=[(PRE, note("c"))]) == "efapcz"
    assert run() == "fapz"
    llama.reset_hooks()
    assert run(fwd_hooks=[(Z, note("k"))], reset_hooks_end=False) == "pk"
    assert run() == "pk"
    llama.reset_hooks(including_permanent=True)
    assert run() == ""


def test_in_place_returned_and_unbatched_edits_agree(llama, llama_oracle):
    tokens = random_tokens(1, 6)

    def in_place(z, hook):
        z[..., 1, :] = 0

    def returned(z, hook):
        assert z.dim() == 3
        return z * torch.tensor([1, 0, 1, 1], device=z.device)[:, None]

    expected = llama_oracle.run_with_hooks(tokens, fwd_hooks=[(Z, in_place)])
    assert_close(llama.run_with_hooks(tokens, fwd_hooks=[(Z, in_place)]), expected)
    assert_close(llama.run_with_hooks(tokens, fwd_hooks=[(Z, returned)], remove_batch_dim=True), expected)


def test_a_tensor_returned_at_resid_mid_replaces_the_stream(llama):
    clean, corrupted, mid = random_tokens(1, 6, seed=1), random_tokens(1, 6, seed=2), "blocks.1.hook_resid_mid"
    logits, cache = llama.run_with_cache(clean, names_filter=mid)
    assert_close(llama.run_with_hooks(corrupted, fwd_hooks=[(mid, lambda x, hook: cache[hook.name])]), logits)


def test_hooked_and_plain_runs_share_no_kv_blocks(llama, llama_oracle):
    tokens = random_tokens(1, 150, seed=11)
    plain, steered = llama_oracle(tokens), llama_oracle.run_with_hooks(tokens, fwd_hooks=[(PRE, steer)])
    for hooks, expected in [([(PRE, steer)], steered), ([], plain), ([(PRE, steer)], steered)]:
        assert_close(llama.run_with_hooks(tokens, fwd_hooks=hooks, positions=[-1]), expected[:, -1:])

    def steer_first(x, hook):
        x[0] += VECTOR.to(x)

    both = llama.run_with_hooks(tokens.repeat(2, 1), fwd_hooks=[(PRE, steer_first)], positions=[-1, -1])
    assert_close(both, torch.cat([steered, plain])[:, -1:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.local
def test_hooks_and_edits_that_change_nothing_change_no_bit(tiny, dtype):
    tokens = random_tokens(2, 8)
    with VLLMBridge.from_pretrained(tiny("llama"), dtype=dtype) as bridge:
        for setter in (bridge.set_use_attn_result, bridge.set_use_hook_mlp_in, bridge.set_use_split_qkv_input):
            setter(True)
        # A CUDA graph may sum attention in another order than an eager step, so compare eager with eager.
        plain = bridge.run_with_cache(tokens)[0]
        everywhere = lambda name: name != "unembed.hook_out"  # noqa: E731
        for hook in (lambda x, hook: x, lambda x, hook: x.clone(), edits.Add(torch.ones(1), scale=0), edits.Scale(1.0)):
            assert torch.equal(bridge.run_with_hooks(tokens, fwd_hooks=[(everywhere, hook)]), plain)
        stream = lambda name: "resid" in name or name.endswith(("attn_out", "mlp_out"))  # noqa: E731
        assert torch.equal(bridge(tokens, fwd_hooks=[(stream, edits.Add(VECTOR, scale=0))]), bridge(tokens))
        # Nor does an edit of one prompt touch its neighbour's bits.
        first = [(stream, edits.PerPrompt([edits.Add(VECTOR), None]))]
        assert torch.equal(bridge(tokens, fwd_hooks=first)[1], bridge(tokens)[1])


def test_a_failing_hook_gives_its_error_and_the_next_call_works(llama):
    assert_failing_hooks_lose_nothing(llama, Z)


@pytest.mark.local
def test_a_hook_may_read_weights_and_run_another_bridge(llama, tiny):
    tokens, seen = random_tokens(1, 5), {}
    with VLLMBridge.from_pretrained(tiny("gpt2")) as other:

        def look(z, hook):
            seen["attn_out"] = torch.einsum("bphd,hdm->bpm", z, llama.W_O[hook.layer()])
            seen["other"] = other(tokens)

        logits, cache = llama.run_with_cache(tokens, fwd_hooks=[(Z, look)])
        assert_close(seen["other"], other(tokens))
        judged = llama.generate(tokens, 5, stopping_criteria=lambda ids, _: other(ids).shape[1] == 7, stop_at_eos=False)
        assert judged.shape == (1, 7)
    assert_close(seen["attn_out"], cache["attn_out", 2])
    assert_close(logits, llama(tokens))


def test_caching_hooks_fill_their_dict_until_they_are_removed(llama, llama_oracle):
    tokens = random_tokens(2, 5)
    kept, hooks, backward = llama.get_caching_hooks()
    llama.run_with_hooks(tokens, fwd_hooks=hooks, bwd_hooks=backward)
    assert set(kept) > set(llama.run_with_cache(tokens)[1])
    assert_close(kept[POST], llama_oracle.run_with_cache(tokens)[1][POST])
    kept = llama.add_caching_hooks([PRE, Z], remove_batch_dim=True)
    assert list(llama.list_hooks()) == [PRE, Z]
    assert llama.mod_dict[Z].fwd_hooks and llama.mod_dict["blocks.2.attn"] is llama.blocks[2].attn
    llama(tokens[:1])
    llama.remove_all_hook_fns()
    llama(tokens[1:])
    assert_caches_close(kept, llama_oracle.run_with_cache(tokens[:1], remove_batch_dim=True)[1])
    with pytest.raises(NotImplementedError, match="record"):
        llama.get_caching_hooks(pos_slice=-1)


def test_an_edit_of_padding_alone_is_warned_of(llama):
    def last_column(x, hook):
        x[:, -1] += 1

    with pytest.warns(UserWarning, match=r"only padding in prompts \[0\]"):
        llama.run_with_hooks(["w5", "w6 w7"], fwd_hooks=[(PRE, last_column)])


@pytest.mark.local
def test_a_generation_too_large_for_one_step_names_the_setting(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), max_num_batched_tokens=32, max_num_seqs=4) as bridge:
        for shape, setting in [((3, 11), "max_num_batched_tokens"), ((5, 2), "max_num_seqs")]:
            with pytest.raises(ValueError, match=setting):
                bridge.generate(random_tokens(*shape), fwd_hooks=[(PRE, steer)])
        assert bridge.generate(random_tokens(4, 8), stop_at_eos=False, fwd_hooks=[(PRE, steer)]).shape == (4, 18)


MODULE_CHANGES = [
    *(
        f"bridge.{module}.register_{kind}_hook(print)"
        for module in ("blocks[1].mlp", "blocks", "ln_final", "blocks[1].hook_resid_pre")
        for kind in ("forward", "forward_pre", "backward", "full_backward", "full_backward_pre")
    ),
    *(f"bridge.{name} = other" for name in ("embed", "blocks", "ln_final", "unembed", "hook_embed", "blocks[1]")),
    *(f"bridge.blocks[1].{name} = other" for name in ("mlp", "forward", "attn.hook_z", "mlp.down_proj", "mlp.W_in")),
    *(f"del bridge.{name}" for name in ("ln_final", "blocks[1]", "blocks[1:]", "blocks[1].mlp", "blocks[1].hook_in")),
    *(f"bridge.blocks.{call}" for call in ("append(other)", "insert(0, other)", "pop(1)", "half()", "train()")),
    *(f"bridge.blocks[1].{call}" for call in ("add_module('mlp', other)", "requires_grad_()", "load_state_dict({})")),
    "bridge.blocks[1].mlp = None",
    "bridge.blocks[1].mlp.b_out = None",
    "bridge.blocks[1].mlp.forward = print",
    "bridge.blocks[1].hook_in.forward = print",
    "bridge.blocks[1].hook_in.enable_reshape(print)",
    "bridge.blocks[1].hook_in.add_hook(print, alias_names=['a'])",
    "bridge.blocks[1].set_submodule('attn.hook_z', other)",
    "bridge.ln_final.eps = 1.0",
]


def test_a_change_to_a_module_that_would_not_reach_the_engine_is_refused(llama, llama_oracle):
    before, tokens = dict(llama.blocks.named_modules()), random_tokens(1, 4)
    for statement in MODULE_CHANGES:
        with pytest.raises((AttributeError, NotImplementedError), match=r"engine|vLLM|alias_names"):
            exec(statement, {"bridge": llama, "other": torch.nn.Identity()})
            pytest.fail(statement)
    assert dict(llama.blocks.named_modules()) == before
    assert_close(llama.run_with_hooks(tokens, [(PRE, steer)]), llama_oracle.run_with_hooks(tokens, [(PRE, steer)]))


def test_modules_can_be_sliced_copied_annotated_and_held_by_ones_own(llama):
    assert list(llama.blocks[1:3]) == [llama.blocks[1], llama.blocks[2]]
    llama.blocks[1].note = "seen"
    del llama.blocks[1].note
    llama.blocks.requires_grad_(False).eval()
    x = random_vector(2, 128).to(llama.cfg.device)
    lens = torch.nn.Sequential(copy.deepcopy(llama.ln_final), llama.unembed).to(llama.cfg.device).train()
    assert_close(lens(x), llama.unembed(llama.ln_final(x)))
    lens.eval()


def test_a_hook_that_was_removed_through_its_handle_stops_acting(llama, llama_oracle):
    tokens = random_tokens(1, 4)
    llama.hook_dict[PRE].add_hook(steer).hook.remove()
    assert_close(llama(tokens), llama_oracle(tokens))
