"""interp-engine's static backend: CUDA graphs with a tap after every block, and all of a row's requests at once."""

import asyncio
from importlib.metadata import version
from typing import Any

import torch
import vllm
from interp_engine import Address, AddSpec, SteeringSpec, load_model

from ..rows.passes import GREEDY, Pass, Runner
from ..shapes import Shape

# What vLLM's offline `LLM` chooses on a large card. The async engine that this peer builds would take smaller steps.
STEP_SIZES = {"max_num_batched_tokens": 16384, "max_num_seqs": 1024}


class InterpEngine:
    version = f"interp-engine {version('interp-engine')} on vLLM {vllm.__version__}"

    def __init__(self, model: str, shape: Shape) -> None:
        options = shape.engine_options()
        named = {name: options.pop(name) for name in ("dtype", "max_model_len")}
        low_share = options.pop("gpu_memory_utilization")
        self.model = load_model(model, backend="vllm-static", extra_vllm_kwargs=options | STEP_SIZES, **named)
        # It has sized its taps for the whole card by now. vLLM would refuse to start with that share beside others.
        self.model._engine_kwargs["gpu_memory_utilization"] = low_share
        self.shape = shape
        # The engine boots at its first request, and belongs to that request's loop.
        self.loop = asyncio.new_event_loop()
        self.loop.run_until_complete(self._request([1] * 16, [Address("resid_post", 0)], 2, None))

    def runner(self, row: Pass) -> Runner | None:
        # This backend runs no Python hooks.
        if row.extra == "hook":
            return None
        points = [Address("resid_post", layer) for layer in row.layers(self.shape)]
        steering = [None] * row.n_prompts
        if row.extra == "steer":
            steering = [SteeringSpec.at(points[0], AddSpec(vector, 1.0)) for vector in row.vectors(self.shape)]

        async def together(tokens: torch.Tensor) -> list[Any]:
            prompts = zip(tokens.tolist(), steering, strict=True)
            return await asyncio.gather(*(self._request(ids, points, row.new_tokens, spec) for ids, spec in prompts))

        return Runner(
            lambda tokens: self.loop.run_until_complete(together(tokens)),
            lambda by_prompt: [[captured[point] for captured in by_prompt] for point in points],
        )

    async def _request(self, ids: list[int], points: list[Address], n_new: int, steering: Any) -> Any:
        if not n_new:
            return await self.model.capture(ids, points)
        captured: dict[Address, torch.Tensor] = {}
        params = vllm.SamplingParams(max_tokens=n_new, **GREEDY)
        # `capture_generation` cannot be told to go on past an end-of-text token.
        await self.model.generate_steered(
            ids, params, steering_spec=steering, capture_points=points, capture_out=captured
        )
        return captured
