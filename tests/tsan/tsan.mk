# The programs under TSan. gRPC is not built for it, so TSan is told to look away from gRPC, and grpc_order.c tells it
# what gRPC guarantees.

TSAN_PROGRAMS := $(addprefix build/tsan/bin/,paramd paramctl paramd-bench lib-tests)

# Star, the native door on both paths, libparamd under load, the write-ahead log, and the links between the
# members of a group.
TSAN_SUITES := tests/interop/test_star.py tests/interop/test_native.py \
	tests/interop/test_cluster_programs.py tests/interop/test_cluster_teams.py \
	tests/interop/test_table_calls.py::test_a_rank_whose_answer_a_crash_has_lost_gets_it_again \
	tests/interop/test_bench.py::test_every_workload_runs_and_leaves_nothing_behind \
	tests/interop/test_collectives.py::test_daemons_end_with_identical_bits

.PHONY: test-tsan test-tsan-interop tsan-programs

test-tsan: ## run the Check suites, and daemons with Star and libparamd, under TSan; ARGS picks other pytest suites
	@$(MAKE) MODE=tsan tsan-programs
	@$(MAKE) MODE=tsan $(RUN_PARTS) test-tsan-interop test-lib test-unit

ifeq ($(MODE),tsan)
tsan-programs: $(TSAN_PROGRAMS) $(BUILD)/bin/unit-tests

WHOLE_GRPC := $(BUILD)/lib/libgrpc_whole.so
SUPPRESSIONS := $(BUILD)/suppressions.txt
WRAPPED_FOR_TSAN := $(shell sed -n 's/^DECLARE_WRAPPED(\(.*\));/\1/p' tests/tsan/grpc_order.c)

export TSAN_OPTIONS := halt_on_error=1:atexit_sleep_ms=0:allocator_may_return_null=1:suppressions=$(CURDIR)/$(SUPPRESSIONS)

# TSan can look away only from a shared object. This one is made from gRPC's archives, so that its writes are joined
# as in an optimised daemon. It finds the functions for that in the program.
$(WHOLE_GRPC): server/server.mk tests/tsan/tsan.mk | build/packages.stamp
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(CC) -shared $(LINKER) -Wl,--whole-archive -l:libgrpc.a -l:libgpr.a -Wl,--no-whole-archive,--as-needed \
		$(filter-out -lgrpc -lgpr,$(shell pkg-config --static --libs grpc)) -l:libstdc++.so.6 -lm $(JOIN_BURSTS) -o $@
$(BUILD)/obj/common/rpc/burst.o: override CFLAGS += -fvisibility=default

# TSan sees the calls of memcpy and free by gRPC and the libraries that it needs, but not the locks around them.
$(SUPPRESSIONS): tests/tsan/suppressions.txt $(WHOLE_GRPC)
	@{ cat $<; ldd $(WHOLE_GRPC) | awk '$$2 == "=>" && $$1 != "libc.so.6" { print "called_from_lib:" $$1 }'; } >$@

test-unit $(OP_DECLARATIONS) $(call objects_of,tests/tsan/grpc_order.c): $(SUPPRESSIONS)
$(TSAN_PROGRAMS): $(call objects_of,tests/tsan/grpc_order.c)
$(TSAN_PROGRAMS): private GRPC = $(CURDIR)/$(WHOLE_GRPC) $(WRAPPED_FOR_TSAN:%=-Wl,--wrap=%)

test-tsan-interop: $(TSAN_PROGRAMS)
	PARAMD_BUILD=$(BUILD) tests/run-pytest $(or $(ARGS),$(TSAN_SUITES))
endif
