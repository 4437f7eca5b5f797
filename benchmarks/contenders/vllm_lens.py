"""vllm-lens on vLLM's offline `LLM`. Its plugin always turns compilation and graphs off."""

import torch
from vllm import LLM, SamplingParams
from vllm_lens import Hook, SteeringVector

from ..shapes import Shape
from ..work import GREEDY, METRIC_TOKENS, NO_WARM_UP, ONCE, TWICE, Row, Work, with_clean_token

# A decode step costs the same at any of these lengths. Its hooks run once for each request, layer and step, so 128
# steps of the projected row would take a minute.
NEW_TOKENS, PROJECTED_TOKENS = 32, 8
_uploaded = {}


def on_device(name, vector, stream):
    """Hooks run in the worker, which so uploads each row's vector only once."""
    if name not in _uploaded:
        _uploaded[name] = vector.to(stream)
    return _uploaded[name]


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        # The patching metric is a difference of logits, which log-probabilities of random weights would round away.
        options = {"logprobs_mode": "raw_logits", "kernel_config": NO_WARM_UP}
        self.llm, self.shape = LLM(model, **options, **shape.engine_options()), shape
        self._generate([[1] * 16], [{"output_residual_stream": [0]}], max_tokens=2)

    def prepare(self, row: Row) -> Work | None:
        # It has no writer, and a long job is only more of the same batches.
        if row.is_large or row.is_readout:
            return None
        if row.extra == "patch":
            return Work(self._patch, None, **ONCE)
        layers, vectors = row.layers(self.shape), row.vectors(self.shape).bfloat16()
        vector, unit = vectors[0].clone(), row.direction(self.shape).bfloat16()
        n_new = PROJECTED_TOKENS if row.extra == "project" else min(row.new_tokens, NEW_TOKENS)

        def project(ctx, stream):
            direction = on_device("unit", unit, stream)
            return torch.addr(stream, stream @ direction, direction, alpha=-1)

        def add(ctx, stream):
            return stream + on_device("vector", vector, stream)

        function = {"project": project, "hook": add}.get(row.extra)

        def extras(prompt):
            extra = {"output_residual_stream": layers}
            if row.extra == "steer":
                steering = SteeringVector(activations=vectors[prompt, None].clone(), layer_indices=layers)
                extra["apply_steering_vectors"] = [steering]
            elif function:
                extra["apply_hooks"] = [Hook(fn=function, layer_indices=layers)]
            return extra

        def run(tokens):
            outputs = self._generate(tokens.tolist(), map(extras, range(len(tokens))), max_tokens=max(n_new, 1))
            return [output.activations["residual_stream"] for output in outputs]

        def activations(by_prompt):
            return list(zip(*by_prompt, strict=True))

        if n_new:
            return Work(run, activations, new_tokens=n_new, **ONCE)
        if row.n_prompts == 1:
            return Work(run, activations)
        if row.all_layers:
            return Work(run, activations, n_prompts=4, **ONCE)
        # It has no early exit, so that row runs the whole model.
        return Work(run, activations, n_prompts=64 if row.length > 16 else None, **(ONCE if row.extra else TWICE))

    def _generate(self, prompts, extras, **sampling):
        # The plugin takes its keys out of `extra_args`, so every request needs parameters of its own.
        params = [SamplingParams(**GREEDY, **sampling, extra_args=extra) for extra in extras]
        return self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    def _patch(self, tokens):
        """One request for each cell, all in one batch."""
        below, positions = list(range(self.shape.n_layers - 1)), range(tokens.shape[1])
        (clean,) = self._generate(tokens.flip(1).tolist(), [{"output_residual_stream": below}], max_tokens=1)

        def patch(layer, position):
            value = clean.activations["residual_stream"][layer, position].clone()

            def overwrite(ctx, stream):
                stream[position] = value
                return stream

            return {"apply_hooks": [Hook(fn=overwrite, layer_indices=[layer])]}

        patches = [patch(layer, position) for layer in below for position in positions]
        outputs = self._generate(
            [with_clean_token(tokens, position) for position in positions] + tokens.tolist() * len(patches),
            [{} for _ in positions] + patches,
            max_tokens=1,
            logprobs=len(METRIC_TOKENS),
            logprob_token_ids=list(METRIC_TOKENS),
        )
        scores = torch.tensor([[out.outputs[0].logprobs[0][id_].logprob for id_ in METRIC_TOKENS] for out in outputs])
        return (scores[:, 0] - scores[:, 1]).view(-1, len(positions))
