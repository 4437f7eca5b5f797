"""This package, on a local bridge."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import vllm
from PIL.Image import Image

from transformer_lens_vllm import VLLMBridge, __version__, edits, readouts

from ..rows.calls import GREEDY
from ..rows.images import QUESTION
from ..rows.passes import ZEROED_HEAD, Pass, Runner
from ..shapes import Shape


class OnBridge:
    """The passes, on a bridge that is local or connected."""

    version = f"transformer-lens-vllm {__version__} on vLLM {vllm.__version__}"
    bridge: VLLMBridge
    shape: Shape

    def runner(self, row: Pass) -> Runner:
        names = [f"blocks.{layer}.hook_resid_post" for layer in row.layers(self.shape)]
        vectors = row.vectors(self.shape)
        kept: dict[str, Any] = {"names_filter": names}
        hooks: list[tuple[str, Any]] = []
        if row.extra == "steer":
            hooks = [(names[0], edits.PerPrompt([edits.Add(vector) for vector in vectors]))]
        elif row.extra == "hook":
            vector = vectors[0].to(self.bridge.cfg.device, self.bridge.cfg.dtype)
            hooks = [(names[0], lambda stream, hook: stream + vector)]
        elif row.extra == "probes":
            gated = [edits.When(row.direction(self.shape), 0.0, edits.Add(vector)) for vector in vectors]
            hooks = [(names[0], edits.PerPrompt(gated))]
            probes = [readouts.Linear(name, row.probes(self.shape)) for name in names]
            kept = {"readouts": {f"probes{number}": probe for number, probe in enumerate(probes)}}
        elif row.extra == "head":
            hooks = [self._zeroed_head(row)]
            kept = {"names_filter": names[0].replace("hook_resid_post", "mlp.hook_post")}
        return Runner(partial(self._cache, row, fwd_hooks=hooks, **kept), lambda cache: list(cache.values()))

    def _cache(self, row: Pass, tokens: torch.Tensor, **options: Any) -> Any:
        if row.new_tokens:
            return self.bridge.generate(tokens, row.new_tokens, return_cache=True, device="cpu", **GREEDY, **options)[1]
        # Stock vLLM runs every layer, so we do too.
        self.bridge.early_exit = False
        _, cache = self.bridge.run_with_cache(tokens, return_type=None, device="cpu", **options)
        self.bridge.early_exit = True
        return cache

    def _zeroed_head(self, row: Pass) -> tuple[str, Any]:
        (layer,) = row.layers(self.shape)
        name = f"blocks.{layer}.attn.hook_z"
        scales = torch.ones(self.shape.n_heads, 1)
        scales[ZEROED_HEAD] = 0
        hook = name, edits.Scale(scales)
        # With random weights a head changes too little to be seen in the neurons, so it is checked here.
        heads = self._cache(row.shortened(), row.fresh_prompts(self.shape), names_filter=name, fwd_hooks=[hook])[name]
        assert heads.any(dim=3).eq(scales[:, 0].bool()).all(), "the head was not zeroed"
        return hook


class Ours(OnBridge):
    def __init__(self, model: str, shape: Shape) -> None:
        self.bridge = VLLMBridge.from_pretrained(model, **shape.engine_options())
        self.shape = shape

    def accepted_drafts(self) -> int:
        return self.bridge.step_counts.accepted_tokens

    def look_at(self, images: Sequence[Image]) -> torch.Tensor:
        name = f"blocks.{self.shape.n_layers - 1}.hook_resid_post"
        question = {"type": "text", "text": QUESTION}
        chats = [[{"role": "user", "content": [{"type": "image", "image": image}, question]}] for image in images]
        return self.bridge.run_with_cache(chats, names_filter=name, return_type=None, device="cpu")[1][name]
