// The field names of TensorFlow's GraphDef and of the messages in it, for reading its text form.
//
// The descriptors from proto/tensorflow cannot serve: they leave out what paramd does not read, and hide
// tensors, shapes and types behind bytes and numbers.
#pragma once

#include "common/base/macros.h"

typedef enum pd_field_kind {
  PD_FIELD_MESSAGE,
  PD_FIELD_UNUSED,  // anything that is well formed; it is dropped
  PD_FIELD_BYTES,
  PD_FIELD_INT32,
  PD_FIELD_INT64,
  PD_FIELD_UINT32,
  PD_FIELD_UINT64,
  PD_FIELD_FLOAT,
  PD_FIELD_DOUBLE,
  PD_FIELD_BOOL,
  PD_FIELD_DTYPE,
} pd_field_kind;

typedef struct pd_message_schema pd_message_schema;

typedef struct pd_field_schema {
  const char *name;
  uint32_t number;  // below 32
  pd_field_kind kind;
  bool repeated;
  const pd_message_schema *message;
} pd_field_schema;

struct pd_message_schema {
  const char *name;
  const pd_field_schema *fields;  // ends with a NULL name
  bool is_oneof;
};

extern const pd_message_schema pd_graph_def_schema;

// The number of a name such as DT_FLOAT or DT_INT64_REF.
bool pd_dtype_enum_number(pd_bytes name, uint64_t *out_number);
