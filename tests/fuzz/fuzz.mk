# libFuzzer targets, one for each NAME_fuzz.c. A target that needs more than common/ adds the objects as
# prerequisites of $(BUILD)/bin/NAME-fuzz.

FUZZERS := $(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZ_FLAGS ?= -max_total_time=60

.PHONY: fuzz
fuzz: ## fuzz the parsers; FUZZERS picks some, and FUZZ_FLAGS goes to libFuzzer
	@deploy/install-packages fuzz
	@$(MAKE) MODE=fuzz $(FUZZERS:%=run-%-fuzz)

$(FUZZERS:%=$(BUILD)/bin/%-fuzz): $(BUILD)/bin/%-fuzz: $(BUILD)/obj/tests/fuzz/%_fuzz.o $(COMMON_OBJECTS)
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -fsanitize=fuzzer $^ $(LIBRARIES) -o $@

run-%-fuzz: $(BUILD)/bin/%-fuzz
	@mkdir -p $(BUILD)/corpus/$*
	@$< $(FUZZ_FLAGS) -artifact_prefix=$(BUILD)/$*- $(BUILD)/corpus/$* tests/fuzz/seeds/$* >$(BUILD)/$*.log 2>&1 || \
		{ tail -60 $(BUILD)/$*.log; exit 1; }
	@echo "fuzz $*: $$(tail -1 $(BUILD)/$*.log)"
