// Tensors to and from TensorFlow's TensorProto, with one copy on the way in and none on the way out.
#pragma once

#include "common/tensor/tensor.h"
#include "common/wire/reader.h"
#include "common/wire/writer.h"

// Reads a TensorShapeProto. Unknown sizes, and an unknown rank, come out as -1.
PD_MUST_USE pd_status *pd_shape_decode(pd_reader proto, pd_shape *out_shape);
size_t pd_shape_encoded_size(pd_dims dims);
void pd_shape_encode(pd_writer *writer, pd_dims dims);

// Reads only the type and the shape.
PD_MUST_USE pd_status *pd_tensor_peek(pd_reader proto, pd_dtype *out_dtype, pd_shape *out_shape);

// Takes `tensor_content`, or typed values, of which the last is repeated to fill the shape; none means zeros.
// Errors: INVALID_ARGUMENT; UNIMPLEMENTED for a type that paramd lacks; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_tensor_decode(pd_reader proto, pd_tensor **out_tensor);

// Writes type, shape and content, in the order that TensorFlow parses fastest. The writer retains a large
// tensor instead of copying it. A variant gives a message that every receiver refuses.
size_t pd_tensor_encoded_size(const pd_tensor *tensor);
void pd_tensor_encode(pd_writer *writer, pd_tensor *tensor);

// The bytes of `tensor_content` alone. For strings and handles: all lengths as varints, then all bytes.
size_t pd_content_size(const pd_tensor *tensor);
void pd_content_encode(pd_writer *writer, pd_tensor *tensor);
PD_MUST_USE pd_status *pd_content_decode(pd_dtype dtype, pd_dims dims, pd_reader content,
                                         pd_tensor **out_tensor);
