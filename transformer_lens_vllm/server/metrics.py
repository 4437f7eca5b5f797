"""What `/metrics` says of the engine, under the names that `vllm serve` uses."""

from prometheus_client import Counter, Gauge, Histogram

from .jobs import Jobs

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    """The gauges cover every route. The counters and times are of the OpenAI routes' choices."""

    def __init__(self, jobs: Jobs, model_name: str) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        names = list(labels)
        usage = jobs.backend.usage
        self._labels = labels
        gauges = {
            "vllm:num_requests_running": ("Prompts in the engine's batch.", lambda: usage().running),
            "vllm:num_requests_waiting": ("Prompts in the scheduler's queue.", lambda: usage().waiting),
            "vllm:kv_cache_usage_perc": ("The share of the KV cache in use, from 0 to 1.", lambda: usage().kv_cache),
            "tl_vllm:open_requests": ("Users' requests that run or wait.", jobs.n_open),
        }
        for name, (text, value) in gauges.items():
            Gauge(name, text, names).labels(**labels).set_function(value)
        self._prompt_tokens = Counter("vllm:prompt_tokens", "Tokens of prompts.", names).labels(**labels)
        self._new_tokens = Counter("vllm:generation_tokens", "Tokens generated.", names).labels(**labels)
        self._finished = Counter("vllm:request_success", "Choices finished.", [*names, "finished_reason"])
        first = Histogram("vllm:time_to_first_token_seconds", "Until a first token.", names, buckets=_SECONDS)
        whole = Histogram("vllm:e2e_request_latency_seconds", "Until a last.", names, buckets=_SECONDS)
        self._first = first.labels(**labels)
        self._whole = whole.labels(**labels)

    def count_tokens(self, n_prompt: int, n_before: int, n_new: int, seconds: float) -> None:
        self._new_tokens.inc(n_new)
        if not n_before:
            self._prompt_tokens.inc(n_prompt)
            self._first.observe(seconds)

    def count_finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()
        self._whole.observe(seconds)
