"""The `lens` field of an OpenAI request and of its choices, as `/openapi.json` shows it."""

from base64 import b64decode
from math import prod
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from ..._utils.tensors import dtype_named
from ...edits.kinds import Edit, MaskAttention, make_edit
from ...edits.positions import CheckedWhere
from ...protocol.ops import Condition
from ...spans.parsing import parse_where


class _Strict(BaseModel):
    """It refuses a field that it does not know, and a value of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class EncodedTensor(_Strict):
    """`data` is the base64 of its little-endian bytes, in row-major order. Replies hold float32 and int64."""

    dtype: Literal["float32", "float16", "bfloat16", "float64", "int64"]
    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=8)]
    data: str


JsonTensor = Annotated[EncodedTensor | list[Any] | float, Field(description="A tensor, nested lists or a number.")]


def decode_tensor(given: JsonTensor) -> Tensor:
    if not isinstance(given, EncodedTensor):
        try:
            return torch.tensor(given, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"A tensor's lists must hold numbers, in rows of one length ({error}).") from None
    dtype = dtype_named(given.dtype)
    data = bytearray(b64decode(given.data, validate=True))
    if not 0 < len(data) == prod(given.shape) * dtype.itemsize:
        raise ValueError(f"A {given.dtype} tensor of shape {given.shape} cannot have {len(data)} bytes of data.")
    return torch.frombuffer(data, dtype=dtype).view(given.shape).float()


_Position = Annotated[int, Field(gt=-(2**31), lt=2**31)]


class PositionSlice(_Strict):
    """As Python's slices. Negative numbers count from the end of the prompt."""

    start: _Position | None = None
    stop: _Position | None = None
    step: Annotated[_Position, Field(ge=1)] | None = None


_Named = Annotated[str, Field(description="prompt, generated, or a span as in Python, such as role('assistant').")]
_Where = _Position | list[_Position] | PositionSlice | _Named | None


def _where(given: _Where) -> Any:
    if isinstance(given, str):
        return parse_where(given)
    if isinstance(given, PositionSlice):
        return slice(given.start, given.stop, given.step)
    return given


class _AtPositions(_Strict):
    """By default, at every position."""

    positions: _Where = None

    def where(self) -> CheckedWhere:
        return _where(self.positions)


class EditCondition(_Strict):
    """The edit acts only at the tokens where `x @ direction > above`."""

    direction: JsonTensor
    above: float


class _LensEdit(_AtPositions):
    """What the edits that have a value share."""

    hook: str
    value: JsonTensor
    when: EditCondition | None = None

    def built(self) -> Edit:
        value = decode_tensor(self.value)
        conditions = []
        if self.when is not None:
            conditions.append(Condition(decode_tensor(self.when.direction), self.when.above))
        return make_edit(value=value, positions=self.where(), conditions=conditions, **self._own_arguments())

    def _own_arguments(self) -> dict[str, Any]:
        """Those of `make_edit` that depend on `op`."""
        raise NotImplementedError


class AddEdit(_LensEdit):
    """Add `scale * value`. With `norm_match`, the value is first given the length of the activation."""

    op: Literal["add"]
    scale: float = 1.0
    norm_match: bool = False

    def _own_arguments(self) -> dict[str, Any]:
        kind = "add_matched" if self.norm_match else "add"
        return {"kind": kind, "scale": self.scale}


class ValueEdit(_LensEdit):
    """Set the activation to `value`, multiply it by that, or remove its component along that."""

    op: Literal["set", "scale", "project_out"]

    def _own_arguments(self) -> dict[str, Any]:
        return {"kind": self.op}


class ClampEdit(_LensEdit):
    """Hold the component along `value`, or else `x @ read + bias`, between `min` and `max`."""

    op: Literal["clamp"]
    min: float | None = None
    max: float | None = None
    read: JsonTensor | None = None
    bias: float = 0.0

    def _own_arguments(self) -> dict[str, Any]:
        read = None if self.read is None else decode_tensor(self.read)
        return {"kind": self.op, "min": self.min, "max": self.max, "read": read, "bias": self.bias}


class MaskAttentionEdit(_Strict):
    """Knock out attention from `queries` to `keys`, at a block's `attn.hook_attn_scores`. By default, in every head."""

    op: Literal["mask_attention"]
    hook: str
    keys: _Where
    queries: _Where = None
    heads: int | list[int] | None = None

    def built(self) -> Edit:
        return MaskAttention(_where(self.keys), _where(self.queries), self.heads)


class LensCapture(_AtPositions):
    """A hook's activation at some positions."""

    hook: str


class LinearReadout(_AtPositions):
    """Probes: `x @ weight + bias`, with a weight of shape `[d, k]` or `[d]`."""

    kind: Literal["linear"]
    hook: str
    weight: JsonTensor
    bias: JsonTensor | None = None


class FeaturesReadout(_AtPositions):
    """The strongest features of one of the server's SAEs, as NAME.values and NAME.indices."""

    kind: Literal["features"]
    sae: str
    hook: str | None = Field(None, description="By default, the one that the SAE names.")
    top_k: int = 64


class TopTokensReadout(_AtPositions):
    """The logit lens: the `k` largest logits, as NAME.values and NAME.indices."""

    kind: Literal["top_tokens"]
    hook: str
    k: int = 5


LensReadout = Annotated[LinearReadout | FeaturesReadout | TopTokensReadout, Field(discriminator="kind")]


class StopWhen(_Strict):
    """End a reply with its first token at which this readout, or its output `index`, is above a threshold."""

    readout: str
    above: float
    index: Annotated[int, Field(ge=0)] | None = None


class Lens(_Strict):
    """Edits of the model's activations, and what is returned of them. It applies to each choice."""

    edits: list[Annotated[AddEdit | ValueEdit | ClampEdit | MaskAttentionEdit, Field(discriminator="op")]] = []
    capture: list[str | LensCapture] = []
    readouts: dict[str, LensReadout] = {}
    stop_when: StopWhen | None = None


class LensResult(_Strict):
    """A choice's `lens`. In a stream, each chunk has the positions that are new in it."""

    activations: dict[str, EncodedTensor] = Field(description="Hooks and readouts, as `[pos, ...]`, prompt first.")
    positions: dict[str, list[int]] = Field({}, description="The rows' positions, for those that named `positions`.")


class _ChoiceWithLens(BaseModel):
    """One of OpenAI's choices."""

    model_config = ConfigDict(extra="allow")
    lens: LensResult | None = None


class ReplyWithLens(BaseModel):
    """OpenAI's reply, or one chunk of it."""

    model_config = ConfigDict(extra="allow")
    choices: list[_ChoiceWithLens]
