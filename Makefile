PYTHON ?= python3
GPU_BATCH ?= 32
LORA_BATCH ?= 16
BENCHMARK = $(PYTHON) -m benchmarks.speed --samples 5 --repeats 2 $(if $(PEAK_TFLOPS),--peak_tflops $(PEAK_TFLOPS))
BIN := .venv/bin
FOR_USE := .venv/.installed
FOR_TESTS := .venv/.installed-for-tests

.PHONY: quickstart test lint install gpu-check

quickstart: $(FOR_USE)
	$(BIN)/python quickstart.py

test: $(FOR_TESTS)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(FOR_USE)

# With the machine's own Python and torch, since a GPU machine comes with the build that suits its driver.
gpu-check:
	@$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs CUDA, and this torch finds none")'
	$(PYTHON) -m pytest -rs --show-capture=stderr -m gpu tests/test_gpu.py tests/gpt_from_scratch/test_gradients.py
	$(BENCHMARK) --only step_106m --batch_size $(GPU_BATCH) --compile on --max_seq_len 1024 --output_path out/benchmarks/compiled
	$(BENCHMARK) --only step_moe,chats,decode --batch_size $(GPU_BATCH)
	$(BENCHMARK) --only chats --batch_size $(GPU_BATCH) --dtype float16 --no-flash --output_path out/benchmarks/fp16
	$(BENCHMARK) --only chats_lora,chats_qlora --batch_size $(LORA_BATCH) --output_path out/benchmarks/adapters
	$(PYTHON) -m benchmarks.numpy_gpt

$(FOR_USE): pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Xihe needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -r requirements.txt -e .
	touch $@

$(FOR_TESTS): $(FOR_USE)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@
