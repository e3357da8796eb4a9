PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
ORACLE := .venv/oracle/fastvideo
NEEDS := .venv/fastvideo-needs/torchvision
PEER := .venv/peers/scenedetect
PEER_PACKAGES := .venv/peer-packages/installed
# The tolerances are a CPU's, so only test-gpu sees GPUs. tests/conftest.py makes the groups and orders them.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install bytecode demo test test-browser test-peers test-full test-gpu test-seaweedfs lint docs bench lock

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# FastVideo's own reader, which the tests run on our files. Its dependencies are not needed for that.
$(ORACLE): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target .venv/oracle fastvideo==0.2.1

# What FastVideo's preprocessing needs beyond our own packages. Only its process has this folder on its path.
$(NEEDS): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target .venv/fastvideo-needs datasets==5.2.0 dill==0.4.1 einops==0.8.2 \
		ftfy==6.3.1 imageio-ffmpeg==0.8.2 loguru==0.8.0 multiprocess==0.70.19 omegaconf==2.4.0 pandas==3.1.2 \
		remote-pdb==2.1.0 torchvision==0.28.0 wcwidth==0.9.6

$(PEER): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target .venv/peers scenedetect-headless==0.7.2

$(PEER_PACKAGES): tests/peers/requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

# As an installed wheel has it. Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile the source anew.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q fastvideo_core tasks flows

demo: $(INSTALLED)
	$(BIN)/fvflow demo
	$(BIN)/fvflow report fvflow-demo

test: bytecode $(ORACLE)
	$(PYTEST) -m "not slow and not browser" --ignore tests/peers

# Needs Chromium on PATH, or in FVFLOW_TEST_CHROMIUM. It looks up routes to the outside, so where it can be, it is kept in a
# network of its own.
OWN_NETWORK = unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh
BROWSER = $(if $(shell unshare -rn ip link set lo up 2>/dev/null && echo yes),$(OWN_NETWORK)) $(BIN)/pytest
test-browser: $(INSTALLED)
	$(BROWSER) -m "browser and not slow" --ignore tests/peers

test-peers: bytecode $(ORACLE) $(NEEDS) $(PEER_PACKAGES)
	$(PYTEST) tests/peers

test-full: test-peers
	$(BROWSER) -m browser --ignore tests/peers
	$(PYTEST) -m "not browser" --ignore tests/peers

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu tests/gpu

test-seaweedfs: $(INSTALLED)
	@command -v weed >/dev/null || { echo "Put SeaweedFS's weed on PATH; conda-forge has it as seaweedfs."; exit 1; }
	FVFLOW_TEST_WEED=$$(command -v weed) $(BIN)/pytest -m s3 tests/core

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/write_reference.py

bench: bytecode $(ORACLE) $(NEEDS) $(PEER) $(PEER_PACKAGES)
	$(MAKE) --file benchmarks/Makefile --keep-going --jobs 2 one-thread
	$(MAKE) --file benchmarks/Makefile --keep-going --jobs 1 all-cores

# Pins what is installed now. torch's CUDA packages are left to torch, which pins them for each platform.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -viE '^(nvidia-|cuda-|triton)' > requirements.txt
