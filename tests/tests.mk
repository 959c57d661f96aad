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
$(BUILD)/bin/count-locks.so: tests/tools/count_locks.c tests/tools/lock_counts.h
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(CC) $(LANGUAGE) $(WARNINGS) -O2 -shared -fPIC $< -o $@

# The tests of the write-ahead log load it into daemons, in the same way.
$(BUILD)/bin/faulty-disk.so: tests/tools/faulty_disk.c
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

.PHONY: test test-unit test-interop test-interop-ops test-interop-rest test-programs test-slow test-asan

test: ## run the unit and interop tests, installing what they need
	@$(MAKE) test-programs
	@$(MAKE) test-unit test-lib
	@$(MAKE) test-interop

test-unit: $(BUILD)/bin/unit-tests ## run the Check suites; CK_RUN_SUITE=NAME picks one
	$<

test-interop: test-programs ## run the pytest suites against real TensorFlow; ARGS goes to pytest
ifdef ARGS
	PARAMD_BUILD=$(BUILD) tests/run-pytest $(ARGS)
else
	@$(MAKE) --output-sync=target -j2 test-interop-ops test-interop-rest
endif

# pytest uses one core, and the op cases are nearly half of its work.
test-interop-ops:
	PARAMD_BUILD=$(BUILD) tests/run-pytest tests/interop/test_ops.py

test-interop-rest:
	PARAMD_BUILD=$(BUILD) tests/run-pytest --ignore tests/interop/test_ops.py

test-slow: test-programs ## run the tests that are too long or too large for CI; ARGS goes to pytest
	tests/run-pytest tests/slow $(ARGS)

test-asan: ## run both under ASan and UBSan
	@$(MAKE) MODE=asan test

.PHONY: test-lib
test-lib: $(BUILD)/bin/lib-tests $(BUILD)/bin/paramd ## run the Check suites of libparamd and the doors
	$<

.PHONY: test-python torch-env

# A sanitised libparamd needs ASan's runtime loaded first. PyTorch and pip would only try the same C again, slowly.
PYTHON_TEST_ENV_asan = LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=$(ASAN_OPTIONS):detect_leaks=0:malloc_context_size=0
PYTHON_TEST_ARGS_asan = --ignore-glob 'tests/python/test_torch*' --ignore tests/python/test_install.py

torch-env:
	@deploy/python-env torch >/dev/null

test-python: all torch-env $(BUILD)/bin/faulty-disk.so ## run the tests of the Python package and of embedding tables; ARGS goes to pytest
	$(PYTHON_TEST_ENV_$(MODE)) PARAMD_BUILD=$(BUILD) TEST_ENV=torch tests/run-pytest tests/python $(PYTHON_TEST_ARGS_$(MODE)) $(ARGS)

test: test-python

.PHONY: test-tensorflow
test-tensorflow: all ## run the tests of paramd.tensorflow; ARGS goes to pytest
	PARAMD_BUILD=$(BUILD) tests/run-pytest tests/tensorflow $(ARGS)

# TensorFlow is not built with the sanitisers, so it cannot load a sanitised op library.
ifeq ($(MODE),opt)
test: test-tensorflow
endif

.PHONY: test-systemd
test-systemd: deb ## install the package in a container and run its units there; needs root
	@deploy/install-packages systemd-test
	tests/systemd/run $(BUILD)/paramd_$(VERSION)_$$(dpkg --print-architecture).deb
