"""Which writes edit the model: those to a weight, and not those to a function's result."""

import pytest
import torch

from ..support import assert_close, random_tokens, random_vector

TOKENS = torch.cat([torch.tensor([[200, 5]]), random_tokens(1, 4)], dim=1)
RESULTS = {
    "direction of an id": lambda bridge: bridge.tokens_to_residual_directions(5),
    "direction of a text": lambda bridge: bridge.tokens_to_residual_directions("w5"),
    "direction of a tensor": lambda bridge: bridge.tokens_to_residual_directions(torch.tensor([5])),
    "embedding": lambda bridge: bridge.embed(torch.tensor(5)),
    "QK": lambda bridge: bridge.QK.A,
    "OV": lambda bridge: bridge.blocks[1].attn.OV.B,
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_a_write_to_a_functions_result_leaves_the_model_alone(llama, llama_oracle, result):
    value = result(llama)
    value /= 100 * value.norm()
    assert_close(llama(TOKENS), llama_oracle(TOKENS))


def add_to_row(model, x):
    model.W_E[200] += x


def take_from_data(model, x):
    model.W_E.data[200] -= x


def copy_row(model, x):
    model.W_E[200] = model.W_E[5]


def add_to_number(model, x):
    model.ln_final.weight[100] += 30


@pytest.mark.parametrize("edit", [add_to_row, take_from_data, copy_row, add_to_number])
def test_an_index_beyond_the_size_of_what_is_assigned(llama, llama_oracle, edit):
    x, weights = random_vector(128), (llama_oracle.W_E, llama_oracle.ln_final.weight)
    originals = [weight.detach().clone() for weight in weights]
    with torch.no_grad():
        try:
            edit(llama_oracle, x)
            expected = llama_oracle(TOKENS)
        finally:
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
    edit(llama, x.to(llama.cfg.device))
    assert_close(llama(TOKENS), expected)
    assert (expected - llama_oracle(TOKENS)).norm() > 0.01 * expected.norm()
