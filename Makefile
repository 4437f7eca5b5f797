# Every target builds the virtual environment that it needs. EXTRA=cpu or EXTRA=cuda overrides the choice of vLLM.
PYTHON ?= python3
VENV ?= .venv
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(EXTRA)
IN_TWO_PROCESSES := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
BENCH := $(BIN)/python -m benchmarks --out benchmarks/results.json
PINS_cpu := --override cpu-overrides.txt --constraint constraints.txt

export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1

.PHONY: install demo docs test test-slow lint check-vllm bench

install: $(READY)

$(READY): pyproject.toml cpu-overrides.txt constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode $(PINS_$(EXTRA)) --editable ".[$(EXTRA),ray,dev]"
	touch $@

demo: $(READY)
	$(BIN)/python demos/logit_lens.py

docs: $(READY)
	$(BIN)/mkdocs build --strict

test: $(READY)
	$(IN_TWO_PROCESSES) -m "not slow"
ifeq ($(EXTRA),cpu)
	TRITON_INTERPRET=1 $(BIN)/pytest tests/worker/test_kernels.py tests/worker/test_attention_kernels.py
endif

test-slow: $(READY)
	$(IN_TWO_PROCESSES) -m "slow and not alone"
	$(BIN)/pytest -m alone

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# With no VERSION, the newest release that the package supports.
check-vllm: $(READY)
	$(BIN)/python -m tools.check_vllm $(VERSION)

# Each line is a part of under eight minutes, whose models share one card of 141 GB. docs/benchmarks.md has the set-up.
bench: $(READY)
	$(BENCH) experiments-8b experiments-gpt2 notebook-8b notebook-gpt2
	$(BENCH) passes-8b passes-1b passes-experts
	$(BENCH) streams crowd connect
	$(BENCH) images drafts
	$(BENCH) peers
	$(BIN)/python -m benchmarks.report
