PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
MEGATRON_VERSIONS := 0.14.0 0.16.1 0.19.2
DEEPSPEED := $(VENV)/deepspeed/0.20.3
DOCS_VENV := $(VENV)/docs
FLOORS_VENV ?= .venv-floors
FLOORS_TESTS ?= tests/conformance tests/examples tests/cli tests/integrations \
	tests/run/test_clipping.py tests/run/test_clipping_ranks.py tests/run/test_turns.py \
	tests/graphs/test_compile.py tests/graphs/test_partitions.py \
	--ignore tests/integrations/megatron --ignore tests/integrations/test_trl.py \
	--ignore tests/integrations/deepspeed
# The parts of `make gpu` that run side by side. What they ignore needs a host or an extra.
GPU_TESTS_training := tests/gpu
GPU_TESTS_graphs := tests/graphs --ignore=tests/graphs/test_compile.py
GPU_TESTS_kernels := tests/metrics/kernels tests/loss/test_ledgers.py tests/benchmarks/test_benchmark.py

.PHONY: demo docs test lint packaging floors bench mistakes gpu

demo: $(VENV)/demo.installed
	$(BIN)/python -m examples.demo

# Three workers keep two cores busy while a test waits for its ranks or for a timeout.
test: $(VENV)/dev.installed $(MEGATRON_VERSIONS:%=$(VENV)/megatron/%) $(DEEPSPEED)
	$(BIN)/python -m pytest --quiet --numprocesses 3 --dist worksteal

# A broken link or anchor fails the build. The theme's search works only from a server.
docs: $(DOCS_VENV)/installed
	rm -rf build/pages
	$(DOCS_VENV)/bin/python docs/gather.py build/pages
	PATH="$(abspath $(DOCS_VENV))/bin:$$PATH" zensical build --clean --strict
	@echo "To read and search it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

bench: $(VENV)/dev.installed $(VENV)/megatron/0.19.2 $(DEEPSPEED)
	$(BIN)/python -m benchmarks

# It installs nothing. The table is printed last and in one piece, whatever the tests say.
gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or \
		sys.exit(f'torch {torch.__version__} finds no CUDA device, and make gpu needs one.')"
	@$(MAKE) --keep-going --jobs --output-sync --no-print-directory \
		gpu-training gpu-graphs gpu-kernels; status=$$?; \
	table=$$($(PYTHON) -m benchmarks gpu) || status=1; \
	printf '\n%s\n' "$$table"; exit $$status

gpu-%:
	$(PYTHON) -m pytest --quiet -m gpu -rfEs --continue-on-collection-errors \
		-o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true $(GPU_TESTS_$*)

mistakes: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks.mistakes

packaging: $(VENV)/dev.installed
	$(BIN)/python -m pytest --quiet -m packaging tests/installing

floors: $(FLOORS_VENV)/floors.installed
	$(FLOORS_VENV)/bin/python -m pytest --quiet $(FLOORS_TESTS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# torch goes in alone, so that no other package has a say in which build of it is chosen.
$(VENV)/torch.installed: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	touch $@

$(VENV)/demo.installed: $(VENV)/torch.installed pyproject.toml
	$(INSTALL) --editable ".[lightning,tnt]"
	touch $@

$(VENV)/dev.installed: $(VENV)/torch.installed pyproject.toml
	$(INSTALL) --editable ".[dev]"
	touch $@

# The site needs no torch. ruff lays out the reference's signatures.
$(DOCS_VENV)/installed: constraints.txt
	$(PYTHON) -m venv $(DOCS_VENV)
	$(DOCS_VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		zensical mkdocstrings-python ruff
	touch $@

# Megatron's versions, side by side. On a CPU it needs none of its dependencies but torch and triton.
$(VENV)/megatron/%: | $(VENV)/torch.installed
	$(INSTALL) --no-deps --ignore-requires-python --target $@ megatron-core==$*

# Apart from the others, since the hosts import it wherever they can find it. Nothing is compiled.
$(VENV)/deepspeed/%: | $(VENV)/dev.installed
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(INSTALL) --no-deps --no-build-isolation --target $@ \
		deepspeed==$* einops hjson msgpack ninja py-cpuinfo

# Each lower bound of pyproject.toml becomes a pin. The tools keep their usual versions.
$(FLOORS_VENV)/floors.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(FLOORS_VENV)
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(FLOORS_VENV)/pins.txt
	grep -E '^(hypothesis|jsonargparse|pytest|selenium)' constraints.txt >> $(FLOORS_VENV)/pins.txt
	$(FLOORS_VENV)/bin/python -m pip install --quiet --constraint $(FLOORS_VENV)/pins.txt \
		--editable ".[lightning,tnt,accelerate,transformers,fast,tensorboard,wandb,mlflow,report]" \
		alembic hypothesis "jsonargparse[signatures]" psutil pytest pytest-timeout selenium \
		"sqlalchemy<2.1"
	touch $@
