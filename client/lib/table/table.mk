$(BUILD)/obj/client/lib/table/training.o: FILE_FLAGS = $(VECTORISE)
