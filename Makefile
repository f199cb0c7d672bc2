PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed
# The folder of llama.cpp's programs. Name your own, or micromamba installs them.
LLAMA_CPP ?= $(VENV)/llama.cpp/bin
# The same for Ollama's program.
OLLAMA ?= $(VENV)/ollama/bin/ollama

.PHONY: install demo test test-slow test-wine test-arm test-gpu lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/shoestring train examples/faq.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --out runs/demo-faq --memory 900MB
	$(BIN)/shoestring report runs/demo-faq

# Two processes, whose idle threads sleep rather than spin on each other's cores.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadfile

$(LLAMA_CPP):
	micromamba create --yes --quiet --prefix $(VENV)/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

$(OLLAMA):
	micromamba create --yes --quiet --prefix $(VENV)/ollama --channel conda-forge 'ollama=*=cpu*'

test-slow: $(INSTALLED) | $(LLAMA_CPP) $(OLLAMA)
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) OLLAMA=$(abspath $(OLLAMA)) OMP_WAIT_POLICY=passive $(BIN)/pytest -q -m "slow and not gpu" --numprocesses 2 --dist loadfile

test-wine: $(INSTALLED)
	.ci/wine $(BIN)/python $(VENV)/wine

test-arm: $(INSTALLED)
	.ci/arm $(BIN)/python $(VENV)/arm

test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.speed.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
