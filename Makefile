PYTHON ?= python3
BIN := .venv/bin
VISION := .tools/vision/bin
# Ray and botocore probe cloud metadata addresses. Where this wrapper works, nothing leaves the machine.
ISOLATE ?= $(shell ../shared/tools/loopback-only true 2>/dev/null && echo ../shared/tools/loopback-only)
WITH_TOOLS = PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/bin" $(ISOLATE)
# tests/conftest.py makes the groups. Tests often wait, so three processes keep two cores busy. ARGS="-n 0" runs one.
PARALLEL := --dist loadgroup --no-loadscope-reorder --numprocesses
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
ENGINE_TESTS := $(addprefix tests/,engine sharding test_deferred.py warm_start models optim user_dataset tasks launch/test_failures.py launch/test_private_ray.py)

.PHONY: demo test test-vision test-clusters test-installs test-gpu test-torch lint docs setup

demo: .venv/installed
	$(ISOLATE) $(BIN)/raytrain train demo
	@echo
	$(BIN)/raytrain generate runs/demo --prompt 'The "for" statement'

test: setup
	$(WITH_TOOLS) $(BIN)/pytest $(PARALLEL) 3 -m "not clusters and not installs and not vision" $(ARGS)

test-vision: .tools/vision/installed
	PATH="$(CURDIR)/$(VISION):$$PATH" $(ISOLATE) $(VISION)/python -m pytest tests/vision $(ARGS)

test-clusters: setup
	$(WITH_TOOLS) $(BIN)/pytest $(PARALLEL) 2 -m clusters $(ARGS)

# pip needs the network, so the tests isolate only what they then run.
test-installs: .venv/installed
	ISOLATE="$(abspath $(ISOLATE))" $(BIN)/pytest --numprocesses 2 tests/test_installs.py $(ARGS)

# It installs nothing, and runs without Ray or MLflow: a GPU machine has a torch of its own.
test-gpu:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m pytest tests/gpu $(ARGS)

# The engine's tests on another release of torch, as in `make test-torch TORCH=2.10`. conda-forge has CPU builds.
test-torch: .tools/bin/minio
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/torch-$(TORCH)" -c conda-forge pip "python>=3.11,<3.14" "pytorch-cpu=$(TORCH)"
	.tools/torch-$(TORCH)/bin/pip install --quiet --editable '.[dev]'
	$(WITH_TOOLS) .tools/torch-$(TORCH)/bin/python -m pytest $(ENGINE_TESTS) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m raytrain.config.reference > docs/config.md

setup: .venv/installed .tools/bin/minio .tools/bin/azurite-blob

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1  # It asks for torchvision, and does not import it.
	touch $@

# PyPI's torchvision needs the CUDA build of one release of torch. All other packages come from .venv, by a .pth file.
.tools/vision/installed: | .venv/installed
	$(PYTHON) -m venv .tools/vision
	$(VISION)/pip install --quiet torch==2.14.1 torchvision==0.29.1
	$(BIN)/python $(SITE_PACKAGES) > "$$($(VISION)/python $(SITE_PACKAGES))/main.pth"
	$(VISION)/pip install --quiet timm torch-fidelity
	touch $@

.tools/bin/minio:
	@if command -v micromamba >/dev/null; then \
	  micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" -c conda-forge minio-server kubernetes-server kubernetes-client etcd openssl; \
	else echo "micromamba is not installed. Tests that need minio or kube-apiserver skip unless they are on the PATH."; fi

# micromamba wants to create .tools itself, so it goes first.
.tools/bin/azurite-blob: | .tools/bin/minio
	@if command -v npm >/dev/null; then \
	  npm install --silent --ignore-scripts --no-audit --no-fund --prefix .tools/azurite azurite@3.37.0 && \
	  mkdir -p .tools/bin && ln -sf ../azurite/node_modules/.bin/azurite-blob $@; \
	else echo "npm is not installed. Tests that need Azurite skip unless azurite-blob is on the PATH."; fi
