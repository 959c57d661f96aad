$(BUILD)/bin/config-fuzz: $(call objects_of,server/settings.c $(call sources_in,server/config))
