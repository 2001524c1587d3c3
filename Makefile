PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION) python3 python $$(uv python find $(PYTHON_VERSION) 2> /dev/null)
VENV ?= .venv
BIN := $(VENV)/bin
VENV_PYTHON := $(BIN)/python$(PYTHON_VERSION)

.PHONY: demo test lint brain

demo: $(VENV)/.demo
	$(BIN)/voxwarp demo -o demo --overwrite

# PyTorch's idle threads would spin on the core that the other half of the tests needs.
test: $(VENV)/.dev
	GOMP_SPINCOUNT=1000 $(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The recipe of the bundled model. MAPS is a directory of SynthSeg's 20 label maps: see docs/brain.md.
TRAIN = $(BIN)/voxwarp train --synthesize $(MAPS) --texture mni152 --validation 0
brain: $(VENV)/.train
	test -e brain-first.safetensors -a ! -e .brain-first.safetensors.training || $(TRAIN) --minutes 149 -o brain-first.safetensors
	$(TRAIN) --from brain-first.safetensors --seed 1 --minutes 92 -o brain.safetensors

# PYTHON lists the candidates. The first that has the required version creates the environment.
$(VENV_PYTHON):
	@test ! -e $(BIN)/python || { echo "$(VENV) is not a Python $(PYTHON_VERSION) environment. Remove it, and run make again." >&2; exit 1; }
	@for python in $(PYTHON); do \
		case "$$("$$python" --version 2> /dev/null)" in "Python $(PYTHON_VERSION)."*) exec "$$python" -m venv $(VENV);; esac; \
	done; \
	echo "Python $(PYTHON_VERSION) was not found. Install it (uv python install $(PYTHON_VERSION), or python.org/downloads), or pass PYTHON=/path/to/python." >&2; \
	exit 1

$(VENV)/.demo: pyproject.toml | $(VENV_PYTHON)
	$(BIN)/pip install --quiet -e '.[mni]'
	touch $@

$(VENV)/.train: pyproject.toml | $(VENV_PYTHON)
	$(BIN)/pip install --quiet -e '.[mni,train]'
	touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(VENV_PYTHON)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
