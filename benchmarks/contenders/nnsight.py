"""nnsight on vLLM, with CUDA graphs and a tap after every block.

Work that is the same for every prompt is an edit, which goes to the engine once. The rest is one invoke a prompt.
nnsight ships each `with` block as source, with the variables that it names, so the blocks name little.
"""

import torch
from nnsight import save
from nnsight.modeling.vllm import VLLM
from vllm import SamplingParams

from ..shapes import Shape
from ..work import GREEDY, METRIC_TOKENS, NO_WARM_UP, ONCE, TWICE, Row, Work, with_clean_token

# A block resumes once for each request, layer and step, so 128 steps of the projected row would take most of a minute.
PROJECTED_TOKENS = 16


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        options = {
            # On vLLM 0.30 its taps never fire in a whole decode graph, and it returns nothing.
            "compilation_config": {"cudagraph_mode": "PIECEWISE"},
            "kernel_config": NO_WARM_UP,
        }
        self.model = VLLM(model, dispatch=True, taps=["model.layers.*.output"], **shape.engine_options(), **options)
        self.shape = shape
        self._generate(torch.ones(1, 16, dtype=torch.long), 2)

    def prepare(self, row: Row) -> Work | None:
        self.model.clear_edits()
        # It has no writer, and a long job is only more of the same batches.
        if row.is_large or row.is_readout:
            return None
        if row.extra == "patch":
            self._install_patch_reader()
            return Work(self._patch, None, **ONCE)
        blocks = [self.model.model.layers[layer] for layer in row.layers(self.shape)]
        n_steps = PROJECTED_TOKENS if row.extra == "project" else max(row.new_tokens, 1)

        def activations(by_prompt):
            return list(zip(*by_prompt, strict=True))

        if row.extra == "steer":
            vectors = row.vectors(self.shape).bfloat16()
            return Work(lambda tokens: self._steer(tokens, blocks[0], vectors, n_steps), lambda kept: [kept], **TWICE)
        self._install(row, blocks, n_steps)

        def run(tokens):
            return [output.saves["kept"] for output in self._generate(tokens, n_steps)]

        if row.new_tokens:
            return Work(run, activations, new_tokens=n_steps, **(ONCE if row.extra else TWICE))
        if row.n_prompts == 1:
            return Work(run, activations)
        if row.all_layers:
            return Work(run, activations, n_prompts=4, **ONCE)
        # `tracer.stop()` ends a request only after the step, so the early-exit row runs the whole model.
        return Work(run, activations, n_prompts=64 if row.length > 16 else None, **TWICE)

    def _generate(self, tokens, n_steps):
        prompts = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
        params = SamplingParams(max_tokens=n_steps, **GREEDY)
        outputs = self.model.vllm_entrypoint.generate(prompts, params, use_tqdm=False)
        errors = [error for output in outputs if (error := getattr(output, "nnsight_error", None))]
        assert not errors, errors[0]
        return outputs

    def _install(self, row, blocks, n_steps):
        """A block's output is two tensors whose sum is the stream. Rows stay on the card until the last step."""
        extra = row.extra
        given = {"hook": row.vectors(self.shape)[0], "project": row.direction(self.shape)}.get(extra)
        given = None if given is None else given.bfloat16()
        with self.model.edit() as (tracer, _):
            steps, vector = [[] for _ in blocks], None
            for _ in tracer.iter[:n_steps]:
                for block, rows in zip(blocks, steps, strict=True):
                    update, residual = block.output
                    if vector is None and given is not None:
                        vector = given.to(update.device)
                    if extra == "hook":
                        update += vector
                    elif extra == "project":
                        update.addr_((update + residual) @ vector, vector, alpha=-1)
                    rows.append(update + residual)
            kept = save(torch.stack([torch.cat(rows) for rows in steps]).cpu())  # noqa: F841

    def _steer(self, tokens, block, vectors, n_steps):
        with self.model.trace(max_tokens=n_steps, **GREEDY) as tracer:
            for ids, given in zip(tokens.tolist(), map(torch.clone, vectors), strict=True):
                with tracer.invoke(ids):
                    rows, vector = [], None
                    for _ in tracer.iter[:n_steps]:
                        update, residual = block.output
                        if vector is None:
                            vector = given.to(update.device)
                        update += vector
                        rows.append(update + residual)
                    kept = save(torch.cat(rows).cpu())
        return kept

    def _install_patch_reader(self):
        """Naming `model` ships its whole tree, so the metric goes once, as an edit, and not with each invoke."""
        model, (first, second) = self.model, METRIC_TOKENS
        with model.edit():
            logits = model.logits
            score = save((logits[-1, first] - logits[-1, second]).cpu())  # noqa: F841

    def _patch(self, tokens):
        """One invoke for each cell, all in one batch."""
        below, positions = list(self.model.model.layers)[:-1], range(tokens.shape[1])
        with self.model.trace(tokens[0].flip(0).tolist(), max_tokens=1, **GREEDY):
            clean = save(torch.stack([sum(block.output) for block in below]).cpu())
        swapped = self._generate(torch.tensor([with_clean_token(tokens, position) for position in positions]), 1)
        cells = [
            (block, position, values[position].clone())
            for block, values in zip(below, clean, strict=True)
            for position in positions
        ]
        with self.model.trace(max_tokens=1, **GREEDY) as tracer:
            for block, position, value in cells:
                with tracer.invoke(tokens[0].tolist()):
                    update, residual = block.output
                    update[position], residual[position] = value, 0
                    patched = save(tracer.result.saves["score"])
        return torch.stack([output.saves["score"] for output in swapped] + patched).view(-1, len(positions))
