"""`transformer_lens.tools.analysis`, unmodified, on gpt2."""

import pytest
import torch
from transformer_lens.tools import analysis

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close, boot_oracle

pytestmark = [pytest.mark.slow, pytest.mark.download]

CLEAN, CORRUPT, PARIS, ROME = "France:", "Italy:", 6342, 10598


@pytest.fixture(scope="module")
def models():
    with VLLMBridge.boot_transformers("gpt2") as bridge:
        yield bridge, boot_oracle("gpt2")


def metric(logits):
    return logits[0, -1, PARIS] - logits[0, -1, ROME]


def attribution(model, granularity):
    config = analysis.EdgeAttributionConfig(granularity=granularity)
    return analysis.attribution_patch(model, model.to_tokens(CLEAN), model.to_tokens(CORRUPT), metric, config)


def assert_scores_close(ours, expected):
    assert list(ours) == list(expected)
    assert_close(*(torch.tensor(list(scores.values())) for scores in (ours, expected)), 1e-3)


def test_attribution_of_nodes(models):
    assert_scores_close(*(attribution(model, "node").node_scores for model in models))


def test_attribution_of_edges_and_the_faithfulness_of_their_circuit(models):
    ours, expected = (attribution(model, "edge") for model in models)
    assert_scores_close(ours.edge_scores, expected.edge_scores)
    # Each edge that is left out costs a step of Python, so most stay.
    ranked = expected.top_edges(len(expected.edge_scores))
    circuit = ranked[:5] + ranked[60:]
    ours, expected = (
        analysis.faithfulness(model, model.to_tokens(CLEAN), model.to_tokens(CORRUPT), metric, circuit)
        for model in models
    )
    assert abs(expected.recovered - 1) > 0.05
    assert_scores_close(*({"all": each.recovered, **each.edge_class_recovered} for each in (ours, expected)))


def test_fit_das(models):
    def fit(model):
        base, source = model.to_tokens([CLEAN, CORRUPT]), model.to_tokens([CORRUPT, CLEAN])
        options = {
            "rank": 2,
            "epochs": 4,
            "base_positions": torch.tensor([1, 1]),
            "source_positions": torch.tensor([1, 1]),
        }

        def answers(tokens):
            # Adam would make whole steps of gradients that are only rounding, and TransformerLens would then differ
            # from itself. Scaled down, those fall below Adam's epsilon.
            logits = model(tokens)[:, -1, [PARIS, ROME]]
            return logits.detach() + 1e-7 * (logits - logits.detach())

        return analysis.fit_das(
            model, "blocks.8.hook_resid_post", base, source, torch.tensor([1, 0]), answers, **options
        )

    ours, expected = map(fit, models)
    assert expected.losses[-1] < 0.9 * expected.losses[0]
    assert_close(torch.tensor(ours.losses), torch.tensor(expected.losses), 1e-3)
    assert_close(ours.basis, expected.basis, 1e-3)


def test_the_jacobian_lens_fits_reads_and_steers(models):
    options = {
        "corpus": "one",
        "source_layers": [10],
        "dim_batch": 32,
        "skip_first_positions": 1,
        "show_progress": False,
    }
    ours, expected = lenses = [analysis.JacobianLens.fit(model, [CLEAN], **options) for model in models]
    assert_close(ours.jacobians[10], expected.jacobians[10], 1e-3)
    readouts, effects = [], []
    for lens, model in zip(lenses, models, strict=True):
        readouts.append(lens.readout(model, CORRUPT, return_full_logits=True).lens_logits[10])
        effects.append(model.run_with_hooks(CORRUPT, lens.steering_hooks(model, " Paris", [10])) - model(CORRUPT))
    assert_close(*readouts, 1e-3)
    assert_close(*effects, 1e-3)
    # A lens that TransformerLens fitted serves a bridge too.
    assert_close(expected.readout(models[0], CORRUPT, return_full_logits=True).lens_logits[10], readouts[1], 1e-3)


def test_logit_lens(models):
    assert_close(*(analysis.logit_lens(model, CLEAN, incl_mid=True).values for model in models))


def test_attention_head_subspace_affinity(models):
    assert_close(*(analysis.attention_head_subspace_affinity(model, target_role="K").scores for model in models))


def test_direct_logit_attribution_needs_processed_weights(models):
    """It comes last, since TransformerLens cannot undo the processing."""
    for model in models:
        with pytest.raises(ValueError, match="compatibility mode"):
            analysis.direct_logit_attribution(model, CLEAN, " Paris")
        model.enable_compatibility_mode()
    for unit in ("component", "head", "layer"):
        ours, expected = (
            analysis.direct_logit_attribution(model, CLEAN, " Paris", " Rome", unit=unit) for model in models
        )
        assert ours.labels == expected.labels
        assert_close(ours.attribution, expected.attribution)
    with pytest.raises(ValueError, match="compatibility mode"):
        analysis.JacobianLens.fit(models[0], [CLEAN], corpus="one")
