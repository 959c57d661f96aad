$(BUILD)/bin/regex-fuzz: $(call objects_of,server/kernels/text/regex_compile.c server/kernels/text/regex_match.c)
