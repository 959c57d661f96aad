LIBRARIES += -lfarmhash
