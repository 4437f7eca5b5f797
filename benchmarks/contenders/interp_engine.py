"""interp-engine's static backend: CUDA graphs with a tap after every block, and all of a row's requests at once."""

import asyncio

from interp_engine import AblateSpec, Address, AddSpec, SteeringSpec, load_model
from vllm import SamplingParams

from ..shapes import Shape
from ..work import GREEDY, ONCE, TWICE, Row, Work

# What vLLM's offline `LLM` chooses on a large card. The async engine that this peer builds would take smaller steps.
STEP_SIZES = {"max_num_batched_tokens": 16384, "max_num_seqs": 1024}


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        options = shape.engine_options()
        named = {name: options.pop(name) for name in ("dtype", "max_model_len")}
        low_share = options.pop("gpu_memory_utilization")
        self.model = load_model(model, backend="vllm-static", extra_vllm_kwargs=options | STEP_SIZES, **named)
        # It has sized its taps for the whole card by now. vLLM would refuse to start with that share beside others.
        self.model._engine_kwargs["gpu_memory_utilization"] = low_share
        # The engine belongs to the loop that first uses it.
        self.loop, self.shape = asyncio.new_event_loop(), shape
        self.loop.run_until_complete(self._request([1] * 16, [Address("resid_post", 0)], 2, None))

    def prepare(self, row: Row) -> Work | None:
        # This backend runs no Python hooks and no edit of its overwrites an activation. It has no writer, and a long
        # job is only more of the same batches.
        if row.extra in ("hook", "patch") or row.is_large or row.is_readout:
            return None
        points, vectors = [Address("resid_post", layer) for layer in row.layers(self.shape)], row.vectors(self.shape)
        steering = [None] * row.n_prompts
        if row.extra == "steer":
            steering = [SteeringSpec.at(points[0], AddSpec(vector, 1.0)) for vector in vectors]
        elif row.extra == "project":
            steering = [[SteeringSpec.at(point, AblateSpec(vectors[0])) for point in points]] * row.n_prompts

        async def together(tokens):
            prompts = zip(tokens.tolist(), steering, strict=False)
            return await asyncio.gather(*(self._request(ids, points, row.new_tokens, spec) for ids, spec in prompts))

        def run(tokens):
            return self.loop.run_until_complete(together(tokens))

        def activations(by_prompt):
            return [[captured[point] for captured in by_prompt] for point in points]

        if row.extra == "project":
            return Work(run, activations, **ONCE)
        if row.n_prompts == 1 and not row.new_tokens:
            return Work(run, activations, repeats=9)
        # It has no early exit, so that row runs the whole model.
        return Work(run, activations, n_prompts=16 if row.all_layers else None, **TWICE)

    async def _request(self, ids, points, n_new, steering):
        if not n_new:
            return await self.model.capture(ids, points)
        # `capture_generation` cannot be told to go on past an end-of-text token.
        captured, params = {}, SamplingParams(max_tokens=n_new, **GREEDY)
        await self.model.generate_steered(
            ids, params, steering_spec=steering, capture_points=points, capture_out=captured
        )
        return captured
