# The file formats that the command-line programs read and write.

FORMAT_OBJECTS := $(call objects_of,$(call sources_in,client/formats))

$(BUILD)/bin/unit-tests $(BUILD)/bin/pbtxt-fuzz $(BUILD)/bin/npy-fuzz $(BUILD)/bin/literal-fuzz: $(FORMAT_OBJECTS)
