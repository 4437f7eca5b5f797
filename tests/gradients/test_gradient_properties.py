"""Gradients under any mix of features, against TransformerLens with each prompt run alone."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge, edits

from ..support import D_VOCAB, HAS_GPU, assert_close, random_tokens, random_vector
from ..support.adapters import make_adapter, save_merged
from ..support.saes import boot_sae_oracle, random_sae

# vLLM's LoRA kernels for the GPU take half precision only, which would hide small faults.
HAS_LORA = not HAS_GPU
LORA_TARGETS = {
    "llama": ["q_proj", "v_proj", "o_proj", "down_proj"],
    "gpt_neox": ["query_key_value", "dense", "dense_4h_to_h"],
}
WIDE = ["hook_resid_pre", "ln1.hook_normalized", "hook_attn_out", "ln2.hook_normalized", "hook_mlp_out"]
NARROW = ["ln1.hook_scale", "attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z", "mlp.hook_pre", "mlp.hook_post"]
EDITED = ["hook_embed", *(f"blocks.{layer}.{role}" for layer in (0, 2) for role in WIDE)]
READ = [*EDITED, *(f"blocks.{layer}.{role}" for layer in (0, 2) for role in NARROW), "ln_final.hook_normalized"]
SAE_HOOK = "blocks.1.hook_resid_pre"
EDITS = {
    "add": lambda vector, where: edits.Add(vector, 0.5, positions=where),
    "add_matched": lambda vector, where: edits.Add(vector, 0.3, positions=where, norm_match=True),
    "scale": lambda vector, where: edits.Scale(vector, positions=where),
    "project_out": lambda vector, where: edits.ProjectOut(vector, positions=where),
    "python": lambda vector, where: lambda x, hook: x + vector.to(x) * x.tanh(),
}
WEIGHTS = {
    "W_O": lambda model: model.blocks[0].attn.W_O,
    "W_out": lambda model: model.blocks[2].mlp.W_out,
}


@dataclass
class Case:
    """One call. An edit is (kind, hook, positions, whether it is learned, whether each prompt has its own vector)."""

    lengths: list[int]
    adapted: list[bool]
    pads_left: bool
    compatible: bool
    edits: list[tuple]
    # Whether the SAE has its error term, or None for no SAE.
    sae: bool | None
    weight: str | None
    read: list[str]
    reads_cache: bool
    recompute: bool


an_edit = st.tuples(
    st.sampled_from(list(EDITS)), st.sampled_from(EDITED), st.sampled_from([None, -1, [1, 0]]), *[st.booleans()] * 2
)
cases = st.builds(
    Case,
    lengths=st.lists(st.integers(2, 9), min_size=1, max_size=3),
    adapted=st.lists(st.booleans() if HAS_LORA else st.just(False), min_size=3, max_size=3),
    pads_left=st.booleans(),
    compatible=st.booleans(),
    edits=st.lists(an_edit, max_size=3),
    sae=st.none() | st.booleans(),
    weight=st.none() | st.sampled_from(list(WEIGHTS)),
    read=st.lists(st.sampled_from(READ), min_size=1, max_size=5, unique=True),
    reads_cache=st.booleans(),
    recompute=st.booleans(),
)


def processing(with_lora):
    """The bridge refuses to fold the value biases of an adapted model."""
    return {"fold_value_biases": not with_lora}


@pytest.fixture(scope="module", params=["gpt_neox", pytest.param("llama", marks=pytest.mark.slow)])
def models(request, tiny, tmp_path_factory):
    """A bridge, an adapter's folder, and a function that gives oracles. An adapted one has the adapter merged."""
    base, adapter, merged = tiny(request.param), *(tmp_path_factory.mktemp(name) for name in ("adapter", "merged"))
    save_merged(make_adapter(base, adapter, 0, LORA_TARGETS[request.param]), merged)

    @cache
    def oracle(is_adapted, is_compatible, with_lora):
        booted = boot_sae_oracle(str(merged) if is_adapted else base)
        if is_compatible:
            booted.enable_compatibility_mode(disable_warnings=True, **processing(with_lora))
        return booted

    with VLLMBridge.from_pretrained(base, enable_lora=HAS_LORA) as bridge:
        yield bridge, adapter, oracle


@contextmanager
def weight_edited(model, name):
    """With a mean, which compatibility mode must not remove."""
    if name is None:
        yield
        return
    weight = WEIGHTS[name](model)
    before = weight.detach().clone()
    weight.data += 0.03 * (random_vector(*weight.shape) + 0.3).to(weight.device)
    try:
        yield
    finally:
        weight.data.copy_(before)


class Run:
    """One side's tensors and SAE, and what it finds: values and gradients, by name."""

    def __init__(self, case, device):
        self.case, self.found, self.learned = case, {}, {}
        self.saes = [] if case.sae is None else [random_sae(SAE_HOOK).to(device)]
        self.read = case.read + [f"{SAE_HOOK}.hook_sae_acts_post"] * len(self.saes)
        for sae in self.saes:
            self.learned["W_dec"] = sae.W_dec
        self.edits = [self._edit(number, *each) for number, each in enumerate(case.edits)]

    def _edit(self, number, kind, hook, where, is_learned, is_per_prompt):
        vectors = random_vector(3, 128, seed=number).requires_grad_(is_learned)
        if is_learned:
            self.learned[f"edit {number}"] = vectors
        is_per_prompt = is_per_prompt and kind != "python"
        return hook, is_per_prompt, lambda prompt: EDITS[kind](vectors[prompt * is_per_prompt], where)

    def metric(self, logits, activations):
        """Of one prompt. Where the cache is part of the graph, the metric reads that too."""
        total = logits.cpu().log_softmax(dim=-1) @ random_vector(D_VOCAB) / 10
        return total.sum() + self.case.reads_cache * activations[self.read[0]].cpu().sin().sum()

    def note(self, prompt, logits, activations, gradients):
        self.found[f"logits of prompt {prompt}"] = logits
        for name in self.read:
            self.found[f"{name} of prompt {prompt}"] = activations[name]
            self.found[f"gradient at {name} of prompt {prompt}"] = gradients[name]

    def results(self):
        return self.found | {name: tensor.grad for name, tensor in self.learned.items()}


def run_bridge(bridge, case, prompts, loras):
    run, width = Run(case, bridge.cfg.device), max(case.lengths)
    places = [slice(width - length, None) if case.pads_left else slice(length) for length in case.lengths]
    tokens, mask = torch.zeros(2, len(prompts), width, dtype=torch.long)
    for row, (prompt, place) in enumerate(zip(prompts, places, strict=True)):
        tokens[row, place], mask[row, place] = prompt, 1
    hooks = [
        (hook, edits.PerPrompt([*map(make, range(len(prompts)))]) if is_per_prompt else make(0))
        for hook, is_per_prompt, make in run.edits
    ]
    gradients = {}

    def keep(name):
        return name, lambda gradient, hook: gradients.update({name: gradient})

    def of_prompt(tensors, row):
        return {name: tensors[name][row, places[row]] for name in run.read}

    bridge.requires_grad_(case.reads_cache).recompute = case.recompute
    backward = [] if case.reads_cache else [*map(keep, run.read)]
    with bridge.saes(run.saes, use_error_term=case.sae), bridge.hooks(hooks, backward):
        logits, cache = bridge.run_with_cache(tokens, attention_mask=mask, names_filter=run.read, lora=loras)
    for name in run.read * case.reads_cache:
        cache[name].retain_grad()
    sum(run.metric(logits[row, place], of_prompt(cache, row)) for row, place in enumerate(places)).backward()
    gradients = gradients or {name: cache[name].grad for name in run.read}
    for row, place in enumerate(places):
        run.note(row, logits[row, place], of_prompt(cache, row), of_prompt(gradients, row))
    return run.results()


def run_oracle(oracle, run, row, prompt):
    kept = {}

    def keep(name):
        def as_own_node(x, hook):
            kept[name] = x.clone() if x.requires_grad else x.clone().requires_grad_()
            kept[name].retain_grad()
            return kept[name]

        return name, as_own_node

    hooks = [*((hook, make(row)) for hook, _, make in run.edits), *map(keep, run.read)]
    with weight_edited(oracle, run.case.weight), oracle.saes(run.saes, use_error_term=run.case.sae):
        logits = oracle.run_with_hooks(prompt[None], fwd_hooks=hooks)[0]
        activations = {name: x[0] for name, x in kept.items()}
        run.metric(logits, activations).backward()
    run.note(row, logits, activations, {name: x.grad[0] for name, x in kept.items()})


@settings(max_examples=100)
@given(case=cases)
def test_any_mix_of_features_has_transformer_lens_gradients(models, case):
    bridge, adapter, oracle = models
    prompts = [random_tokens(length, seed=seed) for seed, length in enumerate(case.lengths)]
    adapted = case.adapted[: len(prompts)]
    bridge.reset_weights()
    bridge.enable_compatibility_mode(no_processing=not case.compatible, **processing(any(adapted)))
    run = partial(run_bridge, bridge, case, prompts, [adapter if each else None for each in adapted])
    with weight_edited(bridge, case.weight):
        if case.compatible and case.weight and any(adapted) and bridge.cfg.normalization_type.startswith("LN"):
            with pytest.raises(NotImplementedError, match="no longer centred"):
                run()
            return
        ours = run()
    theirs = Run(case, "cpu")
    for row, prompt in enumerate(prompts):
        run_oracle(oracle(adapted[row], case.compatible, case.compatible and any(adapted)), theirs, row, prompt)
    for name, expected in theirs.results().items():
        assert_close(ours[name], expected, what=name)
