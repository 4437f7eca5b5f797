"""A Triton kernel that applies many small linear readouts, and writes each result to its own address."""

import torch
import triton
import triton.language as tl

# The columns of its table, which has a line for each row that a probe reads. Tensors are given by their addresses.
LINE_SIZE = 6
SLOT, TARGET, MATRIX, BIAS, BUFFER, D_OUT = range(LINE_SIZE)
_SLOT = tl.constexpr(SLOT)
_TARGET = tl.constexpr(TARGET)
_MATRIX = tl.constexpr(MATRIX)
_BIAS = tl.constexpr(BIAS)
_BUFFER = tl.constexpr(BUFFER)
_D_OUT = tl.constexpr(D_OUT)
_LINE_SIZE = tl.constexpr(LINE_SIZE)
_INPUTS_AT_ONCE = 512
# A GPU reads at least this many neighbouring floats.
_OUTPUTS_AT_ONCE = 8


@triton.jit(do_not_specialize=["age"])
def _probe(arena, table, age, WIDTH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr):  # type: ignore[no-untyped-def]
    line = table + tl.program_id(0) * _LINE_SIZE
    d_out = tl.load(line + _D_OUT)
    first_output = tl.program_id(1) * OUTPUTS
    if first_output < d_out:
        row = arena + tl.load(line + _SLOT) * WIDTH
        matrix = tl.load(line + _MATRIX).to(tl.pointer_type(tl.float32))
        bias = tl.load(line + _BIAS).to(tl.pointer_type(tl.float32))
        buffer = tl.load(line + _BUFFER).to(tl.pointer_type(tl.float32))
        outputs = first_output + tl.arange(0, OUTPUTS)
        is_output = outputs < d_out
        sums = tl.zeros((INPUTS, OUTPUTS), tl.float32)
        for start in range(0, WIDTH, INPUTS):
            inputs = start + tl.arange(0, INPUTS)
            is_input = inputs < WIDTH
            x = tl.load(row + inputs, is_input, 0.0).to(tl.float32)
            places = inputs[:, None] * d_out + outputs[None, :]
            sums += x[:, None] * tl.load(matrix + places, is_input[:, None] & is_output[None, :], 0.0)
        values = tl.sum(sums, axis=0) + tl.load(bias + outputs, is_output, 0.0)
        target = tl.load(line + _TARGET) + age
        tl.store(buffer + target * d_out + outputs, values, is_output)


def probe(arena: torch.Tensor, table: torch.Tensor, age: int, most_outputs: int) -> None:
    """`buffer[target + age] = arena[slot] @ matrix + bias` for each line. All but the arena are contiguous float32."""
    grid = (len(table), triton.cdiv(most_outputs, _OUTPUTS_AT_ONCE))
    _probe[grid](arena, table, age, WIDTH=arena.shape[1], INPUTS=_INPUTS_AT_ONCE, OUTPUTS=_OUTPUTS_AT_ONCE)
