"""The tools that are compared. Each class takes a model's folder and its shape, and has `shape` and `version`."""

from typing import NamedTuple


class Contender(NamedTuple):
    """A tool, as the harness knows it without importing it."""

    title: str
    # Its module in this folder, and its class.
    path: str
    # Whether it runs in the environment of stock vLLM and the peers.
    is_foreign: bool = False
    # A peer's call can take a minute, so it warms up on a brief one, and may be timed only once.
    is_peer: bool = False


CONTENDERS = {
    "ours": Contender("This package", "ours:Ours"),
    "our_server": Contender("`tl-vllm serve`", "our_server:OurServer"),
    "our_server_of_four": Contender("`tl-vllm serve`, four front ends", "our_server:OurServerOfFour"),
    "stock": Contender("Stock vLLM", "stock:Stock", is_foreign=True),
    "stock_server": Contender("`vllm serve`", "stock_server:StockServer", is_foreign=True),
    "transformer_lens": Contender("TransformerLens", "transformer_lens:TransformerLens", is_peer=True),
    "nnsight": Contender("nnsight", "nnsight:NNsight", is_foreign=True, is_peer=True),
    "vllm_lens": Contender("vllm-lens", "vllm_lens:VllmLens", is_foreign=True, is_peer=True),
    "interp_engine": Contender("interp-engine", "interp_engine:InterpEngine", is_foreign=True, is_peer=True),
}
