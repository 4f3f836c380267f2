VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
OLDEST_VENV ?= .venv-oldest
OLDEST_PYTHON ?= python3.10
NEWEST_VENV ?= .venv-newest
NEWEST_PYTHON ?= python3.14

.PHONY: demo test test-heavy test-versions test-oldest test-newest lint cases quick-cases bench test-gpu compare-gpu docs

demo: $(VENV)/.runtime
	$(BIN)/preflight run --gpu h100 examples/finetune.py; test $$? -eq 1
	$(BIN)/preflight run examples/train.py --epochs 30; test $$? -eq 1
	$(BIN)/preflight run configs/wide-masks.yaml; test $$? -eq 1
	$(BIN)/preflight run configs/healthy.yaml

PYTEST := $(BIN)/python -m pytest -q -n 3 --dist worksteal
FRAMEWORK_TESTS := $(addprefix tests/session/test_,lightning.py transformers.py trainers.py tokens_in_frameworks.py)
# Even to collect those would import the frameworks, and slow each of the other tests' forks by half.
QUICK := -m "not heavy" $(FRAMEWORK_TESTS:%=--ignore %)

test: $(VENV)/.development
	$(PYTEST) $(QUICK)

test-heavy: $(VENV)/.development
	$(PYTEST) -m heavy

# The lower bounds in pyproject.toml, and the releases of other libraries that go with them.
OLDEST := 'torch==2.6.*' 'lightning==2.2.*' 'transformers==4.46.*' 'pytorch-lightning==2.2.*' 'torchvision==0.21.*' \
	'numpy==1.24.*' 'accelerate==1.1.*' 'peft==0.13.*' 'trl==0.12.*' 'datasets==3.1.*' 'torchdata==0.10.*' \
	'bitsandbytes==0.45.*' 'opencv-python-headless==4.8.*' 'omegaconf==2.3.*'

# Takes the environment, its Python and pip's arguments. It installs every time, since the newest releases change.
define version_tests
test -x $(1)/bin/python || $(2) -m venv $(1)
$(1)/bin/python -m pip install -q -e '.[test]' $(3)
$(1)/bin/python -m pytest -q -n 3 --dist worksteal $(QUICK)
$(1)/bin/python -m pytest -q -n 2 -m heavy $(FRAMEWORK_TESTS)
endef

test-versions: test-oldest test-newest

test-oldest:
	$(call version_tests,$(OLDEST_VENV),$(OLDEST_PYTHON),$(OLDEST))

test-newest:
	$(call version_tests,$(NEWEST_VENV),$(NEWEST_PYTHON),--upgrade --upgrade-strategy eager)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

cases: $(VENV)/.development
	$(BIN)/python benchmarks/score.py

# The configs and some scripts of every family, in two halves at once. All the scripts would add half an hour.
SCORE := $(BIN)/python benchmarks/score.py
FIRST_HALF := data-* gpu-* model-* cuda-ok-to-* cuda-half-* fresh-trading-* job-ddp-uneven-* job-resume-without-* late-cuda-*
SECOND_HALF := ok-* real-* scale-* seed-* worker-* lm-no-causal-* loop-clip-* loop-ok-until-* wild-rate-*
quick-cases: $(VENV)/.development
	$(SCORE) $(FIRST_HALF:%=--only '%') & first=$$!; $(SCORE) $(SECOND_HALF:%=--only '%'); second=$$?; \
		wait $$first && test $$second -eq 0

bench: $(VENV)/.development
	$(BIN)/python -m benchmarks $(ONLY)

# These two use the Python that is already there, as on a cluster's node.
test-gpu:
	$(PYTHON) -m pytest -q -m gpu tests/device/test_real_gpu.py

compare-gpu:
	$(PYTHON) -m benchmarks.real_gpu

docs: $(VENV)/.runtime
	$(BIN)/python -c "from preflight._rules.catalogue import manual; print(manual(), end='')" > docs/rules.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@
