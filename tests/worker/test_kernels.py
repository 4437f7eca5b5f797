"""Our Triton kernels against torch's, vLLM's and Hugging Face's arithmetic. With no GPU, Triton interprets them."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional

from transformer_lens_vllm.protocol.ops import apply_edit
from transformer_lens_vllm.worker.cuda_graphs.program import EDIT_CODES, KIND, NUMBER, VECTOR
from transformer_lens_vllm.worker.cuda_graphs.tables import TapTables
from transformer_lens_vllm.worker.kernels import elementwise
from transformer_lens_vllm.worker.kernels import taps as kernels
from transformer_lens_vllm.worker.kernels.norms import Gain, rms_norm
from transformer_lens_vllm.worker.kernels.pending import Pending, Work
from transformer_lens_vllm.worker.kernels.rotations import Rotations, find_pairs
from transformer_lens_vllm.worker.kernels.taps import SiteRun

from ..support import HAS_GPU, TINY_CONFIGS, assert_close, random_tokens, random_vector
from ..support.tap_programs import WIDTH, assert_does_what_the_eager_lane_does, part_of, steps

pytestmark = pytest.mark.triton
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
# The interpreter computes with NumPy, which has no bfloat16.
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * HAS_GPU], ids=str)


@dtypes
@pytest.mark.parametrize("width", [6144, 280])
def test_activations(dtype, width):
    x, bound = 3 * random_vector(7, 2 * width).to(DEVICE, dtype), 2 * torch.finfo(dtype).eps
    kinds = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    }
    gate, linear = (leaf := x.detach().double().requires_grad_()).chunk(2, dim=1)
    for kind, function in kinds.items():
        assert_close(elementwise.activate(x, kind, gated=True), function(gate) * linear, bound)
        assert_close(elementwise.activate(x, kind, gated=False), function(leaf), bound)
    given = random_vector(7, width, seed=1).to(x)
    (gradient,) = torch.autograd.grad(functional.silu(gate) * linear, leaf, given.double())
    assert_close(elementwise.silu_and_mul_backward(x, given), gradient, 4 * bound)


@dtypes
@pytest.mark.parametrize(("n_queries", "n_keys", "d_head", "d_rotary"), [(32, 8, 128, 128), (5, 1, 80, 24)])
def test_rotation(dtype, n_queries, n_keys, d_head, d_rotary):
    from vllm import _custom_ops

    fused = 3 * random_vector(7, n_queries + 2 * n_keys, d_head).to(DEVICE, dtype)
    positions, table = random_tokens(7).to(DEVICE), random_vector(320, d_rotary, seed=1).to(fused)
    heads = fused.split([n_queries, n_keys, n_keys], dim=1)[:2]
    halves = elementwise.Pairs(d_rotary // 2, 1, d_rotary // 2, 1, 0)
    ours = elementwise.rotate(*heads, *table.chunk(2, dim=1), halves, positions)
    _custom_ops.rotary_embedding(positions, *(x.flatten(1) for x in heads), d_head, table, True)
    assert_close(torch.cat(ours, dim=1), torch.cat(heads, dim=1), 2 * torch.finfo(dtype).eps)


def rotation_of(family):
    return import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb


@pytest.mark.parametrize(
    ("family", "n_angles", "step"),
    [("llama", 32, 1), ("gpt_neox", 8, 1), ("gpt_oss", 16, 1), ("glm", 16, 2), ("cohere", 32, 2)],
)
def test_each_way_to_pair_dimensions_is_found(family, n_angles, step):
    assert find_pairs(rotation_of(family), 32, n_angles, DEVICE).step == step


def test_a_rotation_that_differs_by_a_thousandth_is_left_alone():
    def rotation(q, k, cos, sin):
        return rotation_of("llama")(q, k, cos, 1.001 * sin)

    assert find_pairs(rotation, 32, 32, DEVICE) is None


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_one_hugging_face_model_takes_our_rotation_and_others_keep_theirs(family, monkeypatch):
    from transformers import AutoModel

    model, other = (AutoModel.from_config(TINY_CONFIGS[family]()).to(DEVICE).eval() for _ in range(2))
    other.load_state_dict(model.state_dict())
    rotations, tokens, lengths, rotate = Rotations(lambda n_tokens: True), random_tokens(1, 9), [], elementwise.rotate
    for module in model.modules():
        rotations.install(module)
    monkeypatch.setattr(elementwise, "rotate", lambda *args: lengths.append(len(args[0])) or rotate(*args))
    with torch.no_grad():
        assert_close(*(each(tokens.to(DEVICE)).last_hidden_state for each in (model, other)), 1e-5)
    assert lengths.count(9) == model.config.num_hidden_layers


@pytest.mark.parametrize(("family", "n_angles"), [("llama", 32), ("gpt_oss", 16), ("glm4", 16), ("cohere", 32)])
def test_a_rotation_has_the_plain_batched_and_second_derivatives_of_its_original(family, n_angles):
    original = rotation_of(family)
    heads = [random_vector(1, 5, n, 32, seed=n).to(DEVICE).transpose(1, 2).requires_grad_() for n in (4, 2)]
    angles = random_vector(2, 1, 5, n_angles, seed=1).to(DEVICE)

    def derivatives(rotated):
        weights = [random_vector(3, *x.shape, seed=2).to(DEVICE) for x in rotated]
        plain = torch.autograd.grad(rotated, heads, [each[0] for each in weights], retain_graph=True)
        batched = torch.autograd.grad(rotated, heads, weights, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(sum(x.pow(3).sum() for x in rotated), heads, create_graph=True)
        return *rotated, *plain, *batched, *torch.autograd.grad(sum(x.square().sum() for x in first), heads)

    ours = Rotations(lambda n_tokens: False)._rotate(original, *heads, *angles)
    assert ours[0].grad_fn.name() == "_RotateBackward"
    for own, right in zip(derivatives(ours), derivatives(original(*heads, *angles)), strict=True):
        assert_close(own, right, 1e-5)


@dtypes
@pytest.mark.parametrize("is_offset", [False, True])
def test_norms(dtype, is_offset):
    def expected(x):
        return functional.rms_norm(x.double(), (2304,), gain.weight.double() + is_offset, gain.eps)

    # Views, as queries are of a fused projection.
    heads, bound = random_vector(7, 5, 2304).to(DEVICE, dtype)[:, :3], 2 * torch.finfo(dtype).eps
    gain, (x, residual) = Gain(random_vector(2304, seed=1).to(heads), 0.1, is_offset), heads.unbind(1)[:2]
    assert_close(rms_norm(gain, heads)[0], expected(heads), bound)
    output, total = rms_norm(gain, x, residual)
    assert_close(output, expected(x.double() + residual), bound)
    assert torch.equal(total, x + residual)


def run_kernel(program, rows, x, column, arena):
    cells = torch.zeros(len(x), *program.cells.shape[1:], dtype=torch.int32)
    cells[rows] = torch.from_numpy(program.cells)
    vectors = torch.cat([*program.vectors, torch.zeros(1, WIDTH)])
    tables = kernels.Tables(*(each.to(DEVICE) for each in (cells, torch.from_numpy(program.entries), vectors, arena)))
    edited = x.to(DEVICE, copy=True)
    kernels.tap(edited, None, SiteRun(column, 1), 1.0, tables)
    arena.copy_(tables.arena)
    return edited.cpu()


@settings(max_examples=30)
@given(steps())
def test_the_tap_kernel_edits_and_captures_what_the_eager_lane_does(step):
    assert_does_what_the_eager_lane_does(run_kernel, list(map(part_of, step.slices)), step)


class Stream:
    """Three rows of a branch and of the stream. The first is edited in the branch, and the second in the stream."""

    def __init__(self, kind, dtype):
        self.branch, self.residual, gain, vector = random_vector(4, 3, 48).to(DEVICE, dtype)
        self.gain, vector = Gain(gain[0], 1e-5, False), functional.normalize(vector[0].float(), dim=0)
        self.tables = TapTables(["branch", "stream"], 2, 48, dtype, 3, SimpleNamespace(device=DEVICE))
        cells, entries, vectors, self.arena = self.tables._tables
        vectors[1], entries[1, KIND], entries[1, VECTOR] = vector, EDIT_CODES[kind], 1
        entries.view(torch.float32)[1, NUMBER] = 0.7
        cells[0, 0, 0] = cells[1, 1, 0] = 1
        cells[..., 1] = torch.arange(1, 7).view(2, 3).T
        self.edited_branch = self.branch.clone()
        self.edited_branch[0] = apply_edit(kind, self.branch[0], vector, 0.7)
        self.edited_stream = self.edited_branch + self.residual
        self.edited_stream[1] = apply_edit(kind, self.edited_stream[1], vector, 0.7)
        self.bound = 2 * torch.finfo(dtype).eps

    def pending_branch(self):
        return Pending.of(self.branch[None], Work(self.tables, set(), SiteRun(0, 1, branch=1), self.branch))

    def check(self, stream):
        assert_close(stream, self.edited_stream, self.bound)
        assert_close(self.arena[1:], torch.cat([self.edited_branch, self.edited_stream]), self.bound)


@dtypes
@pytest.mark.parametrize("kind", ["add", "add_matched", "set", "scale", "project_out"])
@pytest.mark.parametrize("reader", ["norm", "other"])
@pytest.mark.parametrize("in_halves", [False, True])
def test_a_branch_joins_the_stream_with_both_edits_whoever_reads_it(dtype, kind, reader, in_halves):
    case = Stream(kind, dtype)
    branch = functional.dropout(case.pending_branch(), 0.5, training=False)
    hidden = branch[0] if in_halves else (case.residual[None] + branch)[0]
    residual = case.residual if in_halves else None
    assert hidden.work.take(SiteRun(1, 1), residual) and not case.arena.any()
    if reader == "other":
        case.check(torch.add(hidden, case.residual) if in_halves else hidden.clone())
        return
    assert hidden.work.is_input(residual)
    output, stream = hidden.work.normalize(case.gain)
    case.check(stream)
    assert_close(output, functional.rms_norm(stream.double(), (48,), case.gain.weight.double(), 1e-5), case.bound)
    if not in_halves:
        assert torch.equal(hidden, stream)
        # The eager lane's norm, which gets the stream already summed.
        assert torch.equal(case.tables.tap_and_norm(SiteRun(), None, stream, case.gain, stream)[0], output)


def test_any_other_use_of_a_branch_sees_its_edit_and_a_use_after_the_sum_raises():
    for use in (lambda x: x * 1, lambda x: torch.cat([x]), lambda x: x[:, :], lambda x: x + 0, lambda x: (x + x) / 2):
        case = Stream("add", torch.float32)
        assert_close(use(case.pending_branch())[0], case.edited_branch, case.bound)
    branch = case.pending_branch()
    _ = branch + case.residual[None]
    with pytest.raises(RuntimeError, match="uses a branch again"):
        branch * 2
