# libFuzzer targets, one for each NAME_fuzz.c.

FUZZERS := $(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZ_FLAGS ?= -max_total_time=60

.PHONY: fuzz
fuzz: ## fuzz the parsers; FUZZERS picks some, and FUZZ_FLAGS goes to libFuzzer
	@deploy/install-packages fuzz
	@$(MAKE) MODE=fuzz $(FUZZERS:%=run-%-fuzz)

# The layers that a target needs besides common/.
$(addprefix $(BUILD)/bin/,pbtxt-fuzz npy-fuzz literal-fuzz): $(call archives_of,client/formats client/lib)
$(BUILD)/bin/config-fuzz: $(call archives_of,server/daemon)
$(BUILD)/bin/tables-fuzz: $(SERVER_ARCHIVES)
$(BUILD)/bin/tables-fuzz: private MORE_LIBRARIES = $(SERVER_LIBRARIES)
$(BUILD)/bin/checkpoint-fuzz: $(call archives_of,server/store server/base)
$(BUILD)/bin/replication-fuzz: $(call archives_of,server/replication/protocol)
$(BUILD)/bin/xml-fuzz: $(call archives_of,server/store)
$(BUILD)/bin/xml-fuzz: private MORE_LIBRARIES = $(S3_LIBRARIES)
$(BUILD)/bin/wal-fuzz: $(call archives_of,server/durable server/store server/base)
ifeq ($(MODE),fuzz)
# Instrumented loops cannot be vectorised, although the kernels ask for that.
$(BUILD)/obj/server/kernels/%.o: WARNINGS += -Wno-pass-failed
# The targets link these and spend no time in them, and optimising instrumented code is most of the build.
COLD_FOLDERS := client/lib $(addprefix server/,kernels collective net runtime replication/etcd replication/member \
	service/eager service/worker service/observe service/coordination)
$(foreach folder,$(COLD_FOLDERS),$(BUILD)/obj/$(folder)/%.o): override CFLAGS += -O0
endif
# The fuzzer cannot forge checksums, so these targets take the place of the comparison.
$(BUILD)/bin/checkpoint-fuzz $(BUILD)/bin/wal-fuzz: private MORE_LIBRARIES = -lisal -lsnappy $(S3_LIBRARIES) -Wl,--wrap=pd_checksum_matches

$(FUZZERS:%=$(BUILD)/bin/%-fuzz): $(BUILD)/bin/%-fuzz: $(BUILD)/obj/tests/fuzz/%_fuzz.o $(call archives_of,common)
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -fsanitize=fuzzer $(filter-out %/common.a,$^) $(filter %/common.a,$^) $(MORE_LIBRARIES) $(LIBRARIES) -o $@

run-%-fuzz: $(BUILD)/bin/%-fuzz
	@mkdir -p $(BUILD)/corpus/$*
	@$< $(FUZZ_FLAGS) -artifact_prefix=$(BUILD)/$*- $(BUILD)/corpus/$* tests/fuzz/seeds/$* >$(BUILD)/$*.log 2>&1 || \
		{ tail -60 $(BUILD)/$*.log; exit 1; }
	@echo "fuzz $*: $$(tail -1 $(BUILD)/$*.log)"
