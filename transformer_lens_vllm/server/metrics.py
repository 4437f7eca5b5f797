"""What `/metrics` says of the engine, under the names that `vllm serve` uses."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess, values

from .messages import ServerStatus

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2, 5, 10, 20, 40, 80, 160, 320, 640)


def count_in_folder(folder: str) -> None:
    """From now on this process keeps its counts in files, where every front end can add them up."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    # The library chose when it was imported.
    values.ValueClass = values.get_value_class()


class Metrics:
    """The gauges cover every route. The counters and times are of the OpenAI routes' choices."""

    def __init__(self, model_name: str) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        names = list(labels)
        self._labels = labels
        self._prompt_tokens = Counter("vllm:prompt_tokens", "Tokens of prompts.", names).labels(**labels)
        self._new_tokens = Counter("vllm:generation_tokens", "Tokens generated.", names).labels(**labels)
        self._finished = Counter("vllm:request_success", "Choices finished.", [*names, "finished_reason"])
        first = Histogram("vllm:time_to_first_token_seconds", "Until a first token.", names, buckets=_SECONDS)
        whole = Histogram("vllm:e2e_request_latency_seconds", "Until a last.", names, buckets=_SECONDS)
        self._first = first.labels(**labels)
        self._whole = whole.labels(**labels)
        self._running = self._gauge("vllm:num_requests_running", "Prompts in the engine's batch.")
        self._waiting = self._gauge("vllm:num_requests_waiting", "Prompts in the scheduler's queue.")
        self._kv_cache = self._gauge("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self._open = self._gauge("tl_vllm:open_requests", "Users' requests that run or wait.")

    def count_tokens(self, n_new: int) -> None:
        self._new_tokens.inc(n_new)

    def count_first_token(self, n_prompt: int, seconds: float) -> None:
        self._prompt_tokens.inc(n_prompt)
        self._first.observe(seconds)

    def count_finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()
        self._whole.observe(seconds)

    def report(self, status: ServerStatus) -> bytes:
        """Of all front ends together."""
        self._running.set(status.usage.running)
        self._waiting.set(status.usage.waiting)
        self._kv_cache.set(status.usage.kv_cache)
        self._open.set(status.n_open)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return generate_latest(registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, list(self._labels), multiprocess_mode="mostrecent").labels(**self._labels)
