$(BUILD)/bin/floor: $(call objects_of,tests/bench/floor.c) $(COMMON_OBJECTS)
