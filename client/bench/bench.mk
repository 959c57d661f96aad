# paramd-bench. It has the server's objects for the graph pruner and the op tables.

all: $(BUILD)/bin/paramd-bench

$(BUILD)/bin/paramd-bench: $(call objects_of,$(call sources_in,client/bench client/formats) client/ctl/output.c) \
	$(SERVER_OBJECTS) $(COMMON_OBJECTS)
