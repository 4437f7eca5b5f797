"""vLLM's OpenAI routes, and the types of their requests."""

from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, StreamOptions
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

__all__ = [
    "ChatCompletionRequest",
    "CompletionRequest",
    "StreamOptions",
    "create_chat_completion",
    "create_completion",
    "validate_json_request",
]
