# The test programs, and the targets that run the suites.

# ---- Programs ----

CHECK_PROGRAMS := $(BUILD)/bin/unit-tests $(BUILD)/bin/lib-tests
test-programs: all $(CHECK_PROGRAMS) $(BUILD)/bin/train-cluster $(BUILD)/bin/faulty-disk.so

$(BUILD)/bin/unit-tests: $(call objects_of,$(call sources_in,tests/unit))
$(BUILD)/bin/lib-tests: $(call objects_of,$(call sources_in,tests/lib) tests/unit/main.c tests/unit/graphs.c)
$(CHECK_PROGRAMS): $(call archives_of,client/formats) $(SERVER_ARCHIVES)
$(CHECK_PROGRAMS): private MORE_LIBRARIES = $(SERVER_LIBRARIES) $$(pkg-config --libs check)
$(BUILD)/bin/unit-tests: private MORE_LIBRARIES += $(JOIN_BURSTS)

# lib-tests loads it into daemons. It is built without sanitisers, since it runs before they have started.
$(BUILD)/bin/lib-tests: | $(BUILD)/bin/count-locks.so
$(BUILD)/bin/count-locks.so: tests/tools/count_locks.c tests/tools/lock_counts.h | $(PACKAGES_INSTALLED)
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(CC) $(LANGUAGE) $(WARNINGS) -O2 -shared -fPIC $< -o $@

# The tests of the write-ahead log load it into daemons, in the same way.
$(BUILD)/bin/faulty-disk.so: tests/tools/faulty_disk.c | $(PACKAGES_INSTALLED)
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(CC) $(LANGUAGE) $(WARNINGS) -O2 -shared -fPIC $< -o $@

# Like the examples, it sees only the public header and the shared library.
$(BUILD)/obj/tests/tools/train_cluster.o build/tidy/tests/tools/train_cluster.ok: LANGUAGE += -Iclient/lib

$(BUILD)/bin/train-cluster: $(BUILD)/obj/tests/tools/train_cluster.o $(BUILD)/lib/libparamd.so
	@echo "  LINK $@"
	@$(LINK) $< -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lparamd -pthread -o $@

test-programs: $(BUILD)/bin/storage-tool
$(BUILD)/bin/storage-tool: $(call objects_of,tests/tools/storage_tool.c) $(call archives_of,server/store common)
$(BUILD)/bin/storage-tool: private MORE_LIBRARIES = $(S3_LIBRARIES)

test-programs test-python: $(BUILD)/bin/etcd-tool
$(BUILD)/bin/etcd-tool: $(call objects_of,tests/tools/etcd_tool.c) $(call archives_of,server/replication/etcd common)

# ---- Suites ----

export ASAN_OPTIONS := detect_leaks=1:allocator_may_return_null=1
export UBSAN_OPTIONS := print_stacktrace=1

# A sanitised libparamd needs ASan's runtime loaded first.
PYTHON_TEST_ENV_asan = LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=$(ASAN_OPTIONS):detect_leaks=0:malloc_context_size=0
INTEROP_PYTEST = PARAMD_BUILD=$(BUILD) tests/run-pytest
PYTHON_PYTEST = $(PYTHON_TEST_ENV_$(MODE)) PARAMD_BUILD=$(BUILD) TEST_ENV=torch tests/run-pytest

include tests/parts.mk

.PHONY: test test-unit test-interop test-programs test-slow test-asan

test: test-programs torch-env ## run all suites but the slow ones, installing what they need
	@$(MAKE) $(RUN_PARTS) $(ALL_PARTS)

test-unit: $(BUILD)/bin/unit-tests ## run the Check suites; CK_RUN_SUITE=NAME picks one
	$<

test-interop: test-programs ## run the pytest suites against real TensorFlow; ARGS goes to pytest
ifdef ARGS
	$(INTEROP_PYTEST) $(ARGS)
else
	@$(MAKE) $(RUN_PARTS) $(INTEROP_PARTS)
endif

test-slow: test-programs ## run the tests that are too long or too large for CI; ARGS goes to pytest
	tests/run-pytest tests/slow $(ARGS)

.PHONY: test-versions
test-versions: all ## compare jobs on TensorFlow 1.14, 2.4 and 2.15 with stock; needs micromamba or conda; ARGS goes to pytest
	PARAMD_BUILD=$(BUILD) tests/run-pytest tests/versions $(ARGS)
ifndef ARGS
	PARAMD_BUILD=$(BUILD) TEST_ENV=tf-2.15 tests/run-pytest tests/tensorflow tests/slow/test_coordinated_job.py
endif

test-asan: ## run `make test` under ASan and UBSan; ONLY_CORE=1 leaves out half of the pytest files
	@$(MAKE) MODE=asan test

.PHONY: test-lib
test-lib: $(BUILD)/bin/lib-tests $(BUILD)/bin/paramd ## run the Check suites of libparamd and the doors
	$<

.PHONY: test-python torch-env

torch-env:
	@deploy/python-env torch >/dev/null

test-python: all torch-env $(BUILD)/bin/faulty-disk.so ## run the tests of the Python package and of embedding tables; ARGS goes to pytest
ifdef ARGS
	$(PYTHON_PYTEST) $(call test_files,tests/python/test_*.py) $(ARGS)
else
	@$(MAKE) $(RUN_PARTS) $(PYTHON_PARTS)
endif

.PHONY: test-tensorflow
test-tensorflow: all ## run the tests of paramd.tensorflow; ARGS goes to pytest
	PARAMD_BUILD=$(BUILD) tests/run-pytest tests/tensorflow $(ARGS)

.PHONY: test-systemd
test-systemd: deb ## install the package in a container and run its units there; needs root
	@deploy/install-packages systemd-test
	tests/systemd/run $(BUILD)/paramd_$(VERSION)_$$(dpkg --print-architecture).deb
