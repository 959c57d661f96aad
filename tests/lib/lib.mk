# libparamd's Check suite. It starts real daemons, so it is apart from the suites that run under TSan.

$(BUILD)/bin/lib-tests: $(call objects_of,$(call sources_in,tests/lib) tests/unit/main.c) $(LIB_OBJECTS) $(COMMON_OBJECTS)
$(BUILD)/bin/lib-tests: LIBRARIES += $$(pkg-config --libs check)

test-programs: $(BUILD)/bin/lib-tests

.PHONY: test-lib
test-lib: $(BUILD)/bin/lib-tests $(BUILD)/bin/paramd ## run libparamd's Check suite against real daemons
	$<
