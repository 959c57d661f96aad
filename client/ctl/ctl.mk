# paramctl. It has the server's objects for their op tables.

all: $(BUILD)/bin/paramctl

$(BUILD)/bin/paramctl: $(call objects_of,$(call sources_in,client/ctl client/formats)) \
	$(SERVER_OBJECTS) $(COMMON_OBJECTS)

$(BUILD)/obj/client/ctl/ops.o: build/generated/families.inc
