LIBRARIES += -lisal
