# The formatters and the linters.

.PHONY: lint lint-tools lint-layers format

C_FOLDERS := $(wildcard common server client deploy examples tests)
C_FILES := $(shell find $(C_FOLDERS) -name '*.[ch]' -o -name '*.cc' -o -name '*.inc')
# The Gloo and RocksDB benchmarks need packages that nothing else does.
TIDIED_SOURCES := $(filter-out tests/bench/gloo_allreduce.cc tests/bench/rocksdb_rows.c,$(call sources_in,$(C_FOLDERS)))
TYPED_PYTHON := $(shell find $(filter-out tests,$(C_FOLDERS)) -name '*.py')
TOOL = "$$(deploy/python-env tools)" -m

lint-tools:
	@deploy/install-packages lint

# Each linter has a target of its own, so that `make --keep-going` hears them all.
LINTERS := lint-types lint-c-format lint-python-format lint-python lint-layers
.PHONY: $(LINTERS)

lint: $(LINTERS) $(patsubst %,build/tidy/%.ok,$(basename $(TIDIED_SOURCES))) ## run the formatters' checks and the linters

lint-c-format: | lint-tools
	@clang-format --dry-run -Werror $(C_FILES)

lint-python-format:
	$(TOOL) ruff format --check -q .

lint-python:
	$(TOOL) ruff check -q .

lint-types: torch-env
	$(if $(TYPED_PYTHON),$(TOOL) mypy --strict $(TYPED_PYTHON),@echo "mypy: there is no Python source outside the tests")

lint-layers: ## check that no include runs upward
	@python3 -B tests/tools/check_layers.py $(LAYERS)

# sleef.h declares the AVX2 functions only when they are enabled, so the linter needs the flags too.
build/tidy/server/kernels/framework/simd/avx2.ok: private LANGUAGE += $(AVX2)

# Lints the rule's first prerequisite, with the compiler's flags in $(1).
define tidy
@mkdir -p $(@D)
@echo "  TIDY $<"
@clang-tidy --quiet $< -- $(1) >$@.log 2>&1 || { cat $@.log; exit 1; }
@touch $@
endef

# The object stands for the headers that the file includes.
build/tidy/%.ok: %.c $(BUILD)/obj/%.o .clang-tidy | lint-tools
	$(call tidy,$(LANGUAGE) $(WARNINGS))

build/tidy/%.ok: %.cc $(BUILD)/obj/%.o .clang-tidy | lint-tools
	$(call tidy,$(CXX_LANGUAGE) $(CXX_WARNINGS))

format: lint-tools ## format all C, C++ and Python
	@clang-format -i $(C_FILES)
	@$(TOOL) ruff format -q .
