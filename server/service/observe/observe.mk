LIBRARIES += -levent_extra

# The status page's files, as the bytes of arrays.
build/generated/page/%.inc: server/service/observe/page/%
	@mkdir -p $(@D)
	@od -An -v -tu1 $< | sed -E 's/([0-9]+)/\1,/g' >$@
$(BUILD)/obj/server/service/observe/http.o: \
	$(patsubst server/service/observe/%,build/generated/%.inc,$(wildcard server/service/observe/page/*))
