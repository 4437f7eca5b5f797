"""vLLM's routes that generate, and the types of their requests."""

from vllm.entrypoints.anthropic.api_router import count_tokens, create_messages
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, StreamOptions
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

__all__ = [
    "AnthropicMessagesRequest",
    "ChatCompletionRequest",
    "CompletionRequest",
    "ResponsesRequest",
    "StreamOptions",
    "count_tokens",
    "create_chat_completion",
    "create_completion",
    "create_messages",
    "create_responses",
    "validate_json_request",
]
