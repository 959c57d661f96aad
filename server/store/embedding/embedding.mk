$(BUILD)/obj/server/store/embedding/batch.o: FILE_FLAGS = $(VECTORISE)
