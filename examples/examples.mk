# The examples. They see only the public header, and link with the shared library, as a user's program does.

EXAMPLES := $(patsubst examples/%.c,$(BUILD)/bin/%,$(wildcard examples/*.c))
$(BUILD)/obj/examples/%.o build/tidy/examples/%.ok: LANGUAGE += -Iclient/lib

all: $(EXAMPLES)

$(EXAMPLES): $(BUILD)/bin/%: $(BUILD)/obj/examples/%.o $(BUILD)/lib/libparamd.so
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) $< -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lparamd -lm -o $@

.PHONY: demo
demo: all ## train a click model on two daemons from four C clients
	@examples/demo $(BUILD)/bin
