// Captures: the values that many variables had at one moment, read out slowly while updates go on.
//
// Attach a capture to each variable, then let the moment come. An update asks once, with all its locks held,
// whether it has come, so it falls wholly before or wholly after it: a variable and its optimizer slots
// always agree. Nothing stops for the moment, and nothing is copied at it.
//
// A later sparse update first sets aside the old contents of those of its rows that have not been read out.
// Any other write, and any to a small variable, leaves the whole old tensor to the capture. If memory runs
// short the captures fail, and the update goes on.
//
// One thread calls the reader's functions, which wait for locks. A variable has one capture at a time.
#pragma once

#include "server/store/slab.h"
#include "server/store/variable.h"

#define PD_CAPTURE_PIECE_SIZE (256 * PD_KIB)

// Zeroed at first, and shared by the captures, which it outlives.
typedef struct pd_moment {
  atomic_bool has_come;
  atomic_bool is_lost;  // for lack of memory
} pd_moment;

struct pd_capture {
  pd_variable *variable;  // borrowed; NULL unless attached
  pd_moment *moment;

  // Taken after the variable's lock, and guards the rest. Pieces are read under this alone, so that a queue
  // of writers cannot starve the reader.
  pthread_mutex_t mutex;
  bool is_settled;   // `value` is what the variable had at the moment, or NULL if it had none
  bool owns_value;   // else it is still the variable's, and changes only where it has been set aside
  pd_tensor *value;  // is read in pieces, and set aside in units
  size_t size, row_size, unit_size, units_per_piece, next_piece;
  struct pd_saved_piece **saved;  // by piece; NULL until something is set aside
  pd_slab slab;                   // holds all that is
  struct pd_saved_chunk *spare_chunks;
};

// ---- For the reader ----

void pd_capture_attach(pd_capture *capture, pd_variable *variable, pd_moment *moment);

// Accepts a capture that is zeroed or detached.
void pd_capture_detach(pd_capture *capture);

typedef struct pd_captured {
  bool has_value;
  pd_shape shape;
  const pd_tensor *strings;  // until the detachment; a variable of strings is not read in pieces
} pd_captured;

// Comes after the moment. This and the next are RESOURCE_EXHAUSTED if the moment is lost.
PD_MUST_USE pd_status *pd_capture_open(pd_capture *capture, pd_captured *out_captured);

// Copies the value's next bytes to a buffer of PD_CAPTURE_PIECE_SIZE. At the end the size is 0.
PD_MUST_USE pd_status *pd_capture_read(pd_capture *capture, char *buffer, size_t *out_size);

// ---- For variable.c, which holds the write lock ----

// Comes before each write that follows the moment. `rows` is NULL unless the write is sparse.
// The only error is pd_would_block().
PD_MUST_USE pd_status *pd_capture_before_write(pd_capture *capture, const pd_rows *rows, bool may_block);
