"""This package, with the worker in the benchmark's process."""

import tempfile

import torch

from transformer_lens_vllm import VLLMBridge, edits, patching, readouts

from ..shapes import Shape
from ..work import CLAMP_LEVEL, TOP_K, ZEROED_HEAD, Row, Work, logit_difference, random_sae

GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False}


class Contender:
    def __init__(self, model: str, shape: Shape, **options) -> None:
        """`model` is a folder, or a server's URL."""
        if model.startswith("http://"):
            self.bridge = VLLMBridge.connect(model, **options)
        else:
            self.bridge = VLLMBridge.from_pretrained(model, **shape.engine_options(), **options)
        self.shape = shape

    def prepare(self, row: Row) -> Work | None:
        bridge, vectors = self.bridge, row.vectors(self.shape)
        names = [f"blocks.{layer}.hook_resid_post" for layer in row.layers(self.shape)]
        bridge.early_exit = row.exits_early
        if row.extra == "patch":
            return Work(self._patch, None)
        if row.extra == "score":
            return Work(lambda tokens: bridge.score(*tokens.tensor_split([-row.n_scored], dim=1)).cpu(), None)
        if row.extra == "harvest":
            return self._harvest(names)
        if row.extra == "head":
            return self._zero_head(row)
        if row.is_readout:
            return self._read_out(row, names)
        on_device = vectors[0].to(bridge.cfg.device, bridge.cfg.dtype)
        hook = {
            "steer": edits.PerPrompt([edits.Add(vector) for vector in vectors]),
            "project": edits.ProjectOut(vectors[0]),
            "hook": lambda stream, hook: stream + on_device,
        }.get(row.extra)
        capture = {"names_filter": names, "device": "cpu", "fwd_hooks": [(name, hook) for name in names if hook]}

        def run(tokens):
            if row.new_tokens:
                return bridge.generate(tokens, row.new_tokens, return_cache=True, **GREEDY, **capture)[1]
            return bridge.run_with_cache(tokens, return_type=None, **capture)[1]

        return Work(run, lambda cache: [cache[name] for name in names], warm_up=not row.is_large)

    def _read_out(self, row: Row, names: list[str]) -> Work:
        bridge, direction = self.bridge, row.direction(self.shape)
        if row.extra == "sae":
            hooks, named = [], {"sae": readouts.Features(names[0], random_sae(self.shape, bridge.cfg.device), TOP_K)}
        elif row.extra == "clamp":
            hooks = [(name, edits.Clamp(direction, min=CLAMP_LEVEL)) for name in names]
            named = {"level": readouts.Linear(names[-1], direction)}
        else:
            gated = [edits.When(direction, 0.0, edits.Add(vector)) for vector in row.vectors(self.shape)]
            hooks = [(names[0], edits.PerPrompt(gated))]
            named = {f"probes{n}": readouts.Linear(name, row.probes(self.shape)) for n, name in enumerate(names)}
        options = {"readouts": named, "fwd_hooks": hooks, "device": "cpu"}

        def run(tokens):
            if row.new_tokens:
                return list(bridge.generate(tokens, row.new_tokens, return_cache=True, **GREEDY, **options)[1].values())
            cache = bridge.run_with_cache(tokens, return_type=None, **options)[1]
            return [cache["sae.values"], cache["sae.indices"]]

        return Work(run, None)

    def _zero_head(self, row: Row) -> Work:
        (layer,), kept = row.layers(self.shape), torch.ones(self.shape.n_heads, 1)
        kept[ZEROED_HEAD] = 0
        z, neurons = f"blocks.{layer}.attn.hook_z", f"blocks.{layer}.mlp.hook_post"
        options = {"return_cache": True, "fwd_hooks": [(z, edits.Scale(kept))], "device": "cpu", **GREEDY}
        # With random weights a head changes too little to be seen in the neurons.
        heads = self.bridge.generate(row.fresh_prompts(self.shape), 4, names_filter=[z, neurons], **options)[1][z]
        assert heads.any(dim=3).eq(kept[:, 0].bool()).all(), "the head was not zeroed"

        def run(tokens):
            return [self.bridge.generate(tokens, row.new_tokens, names_filter=neurons, **options)[1][neurons]]

        return Work(run, None)

    def _patch(self, tokens):
        clean = self.bridge.run_with_cache(tokens.flip(1), names_filter=lambda name: name.endswith("resid_pre"))[1]
        return patching.get_act_patch_resid_pre(self.bridge, tokens, clean, logit_difference)

    def _harvest(self, names: list[str]) -> Work:
        def run(tokens):
            folder = tempfile.TemporaryDirectory()
            return folder, self.bridge.harvest(tokens.tolist(), folder.name, names_filter=names, verbose=False)

        def activations(result):
            harvest = result[1]
            return [[harvest.prompt(prompt)[name] for prompt in range(harvest.n_prompts)] for name in names]

        return Work(run, activations, warm_up=False)
