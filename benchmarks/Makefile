# The parts of `make bench`, which calls this file from the repository's root.
# A part that passes leaves its output in .venv/bench/PART.txt, and runs again only after a Python file has changed.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON := .venv/bin/python -u
OUT := .venv/bench
WAN := $(OUT)/proving-wan
LTX2 := $(OUT)/proving-ltx2
SOURCE := $(shell find fastvideo_core tasks flows benchmarks tools -name '*.py')
KEEP_OUTPUT = 2>&1 | tee $@.partial && mv $@.partial $@
output_of = $(patsubst %,$(OUT)/%.txt,$(1))

.PHONY: one-thread all-cores
$(shell mkdir -p $(OUT))

# These parts train or count on one thread, so two can run at a time. The longest come first.
one-thread: export OMP_NUM_THREADS := 1
one-thread: $(call output_of,proving-compare distillation proving-students proving-given_frames proving-control \
	proving-sound best_step evaluation counts students proving-peers)

# These parts time whole commands, and need the machine to themselves.
all-cores: $(call output_of,models waiting host_memory whole_command fastvideo_preprocess orchestration planning \
	scale object_store curation curation_models)

$(WAN):
	rm -rf $@.partial
	$(PYTHON) -m tools.proving.pretrain $@.partial && mv $@.partial $@

$(LTX2):
	rm -rf $@.partial
	$(PYTHON) -m tools.proving.ltx2 $@.partial && mv $@.partial $@

$(call output_of,proving-compare proving-peers): $(OUT)/proving-%.txt: $(SOURCE) | $(WAN)
	rm -rf $(OUT)/runs/$*
	$(PYTHON) -m tools.proving.$* $(WAN) $(OUT)/runs/$* $(KEEP_OUTPUT)

$(call output_of,proving-given_frames proving-control proving-sound): $(OUT)/proving-%.txt: $(SOURCE) | $(LTX2)
	rm -rf $(OUT)/runs/$*
	$(PYTHON) -m tools.proving.$* $(LTX2) $(OUT)/runs/$* $(KEEP_OUTPUT)

$(OUT)/proving-students.txt: $(SOURCE)
	rm -rf $(OUT)/runs/students
	$(PYTHON) -m tools.proving.students $(OUT)/runs/students $(KEEP_OUTPUT)

$(OUT)/models.txt: $(SOURCE) | $(WAN)
	$(PYTHON) -m benchmarks.models --trained-model $(WAN) $(KEEP_OUTPUT)

# FastVideo's script is adapted to a CPU, so ours must run there too.
$(OUT)/fastvideo_preprocess.txt: export CUDA_VISIBLE_DEVICES :=

$(OUT)/%.txt: $(SOURCE)
	$(PYTHON) -m benchmarks.$* $(KEEP_OUTPUT)
