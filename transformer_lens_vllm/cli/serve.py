"""`tl-vllm serve`."""

import argparse
import ipaddress
import os
import socket
from dataclasses import fields
from typing import Any

from ..server.settings import ServerLimits, ServerSettings, flag_of
from .arguments import add_model_arguments, add_overlay_argument, boot_options

_KEYS_VARIABLE = "TL_VLLM_API_KEYS"
# vLLM's option -> the only value with which no request can name a download, or send what `torch.load` reads.
_FIXED_OPTIONS = {"language_model_only": True, "enable_prompt_embeds": False, "enable_mm_embeds": False}
_FRONTEND = ("chat_template", "tool_call_parser", "enable_auto_tool_choice")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("serve", help="serve a model to notebooks and OpenAI clients")
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    add_overlay_argument(parser)
    add = parser.add_argument_group("listening").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; any but loopback needs a key")
    add("--port", type=int, default=8000, help="8000 by default; 0 takes a free one")
    add("--api-key", action="append", default=[], metavar="KEY", help=f"may be repeated; ${_KEYS_VARIABLE} adds more")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="the certificate's private key")
    add("--drain-timeout", type=int, default=60, metavar="SECONDS", help="how long requests may go on after SIGTERM")
    add = parser.add_argument_group("what requests may name").add_argument
    named: dict[str, Any] = {"action": "append", "default": [], "type": _named}
    add("--served-model-name", metavar="NAME", help="the model's name in requests; MODEL by default")
    add("--preset", **named, metavar="NAME=FILE", help="serve saved edits as the model NAME; may be repeated")
    add("--sae", **named, metavar="NAME=FOLDER", help="an SAE that readouts may name; may be repeated")
    add("--lora", **named, metavar="NAME=FOLDER", help="serve a LoRA adapter as the model NAME; may be repeated")
    add("--allow-weight-edits", action="store_true", help="let connected bridges edit the weights, for all users")
    add = parser.add_argument_group("as in `vllm serve`").add_argument
    add("--chat-template", metavar="FILE", help="use this template and not the tokenizer's")
    add("--tool-call-parser", metavar="NAME", help="how tool calls are read from the model's text")
    add("--enable-auto-tool-choice", action="store_true", help="let the model decide when to call a tool")
    add("--reasoning-parser", metavar="NAME", help="how reasoning is told from the reply")
    add("--api-server-count", type=int, default=1, metavar="N", help="how many processes speak HTTP; 1 by default")
    add("--generation-config", choices=("auto", "vllm"), default="auto", help="vllm ignores the checkpoint's defaults")
    add = parser.add_argument_group("limits").add_argument
    for limit in fields(ServerLimits):
        text = f"{limit.metadata['help']} ({limit.default:,} by default)"
        add(flag_of(limit.name), type=type(limit.default), default=limit.default, metavar="N", help=text)


def _run(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    options = _engine_options(arguments)
    # Before the model loads, so that a port that is taken is found at once.
    with _bind(arguments.host, arguments.port, has_keys=bool(settings.api_keys)) as listener:
        from ..bridge import VLLMBridge
        from ..server.openai.catalogue import Catalogue

        catalogue = Catalogue(settings)
        from ..engine.backend import LocalBackend
        from ..server.front_end import FrontEndPlan
        from ..server.run import front_ends, serve
        from ..vllm_compat.server.config import pack_config

        tls = {"ssl_certfile": arguments.ssl_certfile, "ssl_keyfile": arguments.ssl_keyfile}
        plan = FrontEndPlan(settings, catalogue, listener, _url_of(listener, arguments.ssl_certfile), tls, VLLMBridge)
        with (
            front_ends(plan, arguments.api_server_count) as started,
            VLLMBridge.from_pretrained(arguments.model, overlay=arguments.overlay, **options) as bridge,
        ):
            backend = bridge._context.backend
            assert isinstance(backend, LocalBackend)
            backend.engine.owns_process = True
            vllm_config = backend.engine.runtime.configuration.vllm
            serve(backend, pack_config(vllm_config, bridge.cfg.n_ctx, settings.generation_config), plan, started)
    return 0


def _settings(arguments: argparse.Namespace) -> ServerSettings:
    keys = [*arguments.api_key, *os.environ.get(_KEYS_VARIABLE, "").split()]
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise ValueError("An API key must be printable ASCII with no spaces, and cannot be empty.")
    if arguments.api_server_count < 1:
        raise ValueError("--api-server-count must be at least 1.")
    if arguments.ssl_keyfile and not arguments.ssl_certfile:
        raise ValueError("--ssl-keyfile needs --ssl-certfile.")
    model_name = arguments.served_model_name or arguments.model
    _require_distinct("models", [model_name, *(name for name, _ in (*arguments.lora, *arguments.preset))])
    _require_distinct("SAEs", [name for name, _ in arguments.sae])
    return ServerSettings(
        model_name=model_name,
        api_keys=keys,
        limits=ServerLimits(**{limit.name: getattr(arguments, limit.name) for limit in fields(ServerLimits)}),
        loras=dict(arguments.lora),
        presets=dict(arguments.preset),
        saes=dict(arguments.sae),
        allows_weight_edits=arguments.allow_weight_edits,
        drain_seconds=arguments.drain_timeout,
        generation_config=arguments.generation_config,
        frontend={name: getattr(arguments, name) for name in _FRONTEND},
    )


def _require_distinct(kind: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two {kind} are named {name!r}. Give each a name of its own.")


def _engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = boot_options(arguments)
    for name, value in _FIXED_OPTIONS.items():
        if options.get(name, value) != value:
            raise ValueError(f"A server takes only text and token ids, so `{name}` cannot be changed.")
    implied = {"enable_lora": bool(arguments.lora), "reasoning_parser": arguments.reasoning_parser}
    # A kernel that is compiled at its first use would stall every user.
    implied["kernel_config"] = {"enable_jit_warmup": True}
    return {name: value for name, value in implied.items() if value} | options


def _bind(host: str, port: int, has_keys: bool) -> socket.socket:
    if not 0 <= port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, not {port}.")
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if not has_keys and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"Other machines could reach {host}, so it needs a key. Pass --api-key, or set {_KEYS_VARIABLE}."
        )
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another with --port.") from None
    return listener


def _url_of(listener: socket.socket, certificate: str | None) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if certificate else "http"
    return f"{scheme}://{host}:{port}"


def _named(text: str) -> tuple[str, str]:
    name, _, place = text.partition("=")
    if not (name and place):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=PLACE")
    return name, place
