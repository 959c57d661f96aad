// The part of TensorFlow's stable C interface that the op library calls. It is declared here so that the
// build needs no TensorFlow. libtensorflow_framework.so.2 exports all of it.
//
// TensorFlow numbers its types and status codes as paramd.h does, so those enums stand in for its own.
#pragma once

#include "client/lib/paramd.h"

#pragma GCC visibility push(default)

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;

// ---- Statuses ----

TF_Status *TF_NewStatus(void);
void TF_DeleteStatus(TF_Status *status);
void TF_SetStatus(TF_Status *status, pd_code code, const char *message);
pd_code TF_GetCode(const TF_Status *status);

// ---- Tensors ----

size_t TF_DataTypeSize(pd_dtype dtype);  // 0 unless its elements are plain numbers

// It drops only the reference. A kernel's inputs and outputs live until the kernel returns.
void TF_DeleteTensor(TF_Tensor *tensor);
pd_dtype TF_TensorType(const TF_Tensor *tensor);
int TF_NumDims(const TF_Tensor *tensor);
int64_t TF_Dim(const TF_Tensor *tensor, int index);
int64_t TF_TensorElementCount(const TF_Tensor *tensor);
void *TF_TensorData(const TF_Tensor *tensor);

// ---- Registering ----

TF_OpDefinitionBuilder *TF_NewOpDefinitionBuilder(const char *op_name);
void TF_OpDefinitionBuilderAddInput(TF_OpDefinitionBuilder *builder, const char *spec);
void TF_OpDefinitionBuilderAddOutput(TF_OpDefinitionBuilder *builder, const char *spec);
void TF_OpDefinitionBuilderAddAttr(TF_OpDefinitionBuilder *builder, const char *spec);
void TF_OpDefinitionBuilderSetIsStateful(TF_OpDefinitionBuilder *builder, bool is_stateful);
void TF_OpDefinitionBuilderSetShapeInferenceFunction(TF_OpDefinitionBuilder *builder,
                                                     void (*infer)(TF_ShapeInferenceContext *, TF_Status *));
void TF_ShapeInferenceContextSetUnknownShape(TF_ShapeInferenceContext *context, TF_Status *status);
void TF_RegisterOpDefinition(TF_OpDefinitionBuilder *builder, TF_Status *status);

TF_KernelBuilder *TF_NewKernelBuilder(const char *op_name, const char *device,
                                      void *(*create)(TF_OpKernelConstruction *),
                                      void (*compute)(void *, TF_OpKernelContext *), void (*destroy)(void *));
void TF_RegisterKernelBuilder(const char *kernel_name, TF_KernelBuilder *builder, TF_Status *status);

// The one function from beyond the C interface: the method OpDefBuilder::SetIsDistributedCommunication, on
// the object that a TF_OpDefinitionBuilder is. It is NULL in a TensorFlow that lacks it.
__attribute__((weak)) void *pd_tf_set_is_communication(TF_OpDefinitionBuilder *builder) __asm__(
    "_ZN10tensorflow12OpDefBuilder29SetIsDistributedCommunicationEv");

// ---- Making a kernel ----

void TF_OpKernelConstruction_Failure(TF_OpKernelConstruction *construction, TF_Status *status);
void TF_OpKernelConstruction_GetAttrSize(TF_OpKernelConstruction *construction, const char *attr,
                                         int32_t *out_list_size, int32_t *out_total_size, TF_Status *status);
void TF_OpKernelConstruction_GetAttrInt64(TF_OpKernelConstruction *construction, const char *attr,
                                          int64_t *out_value, TF_Status *status);
void TF_OpKernelConstruction_GetAttrString(TF_OpKernelConstruction *construction, const char *attr,
                                           char *out_bytes, size_t capacity, TF_Status *status);
void TF_OpKernelConstruction_GetAttrStringList(TF_OpKernelConstruction *construction, const char *attr,
                                               char **out_values, size_t *out_sizes, int max_values,
                                               void *storage, size_t storage_size, TF_Status *status);

// ---- Running a kernel ----

void TF_OpKernelContext_Failure(TF_OpKernelContext *context, TF_Status *status);
int TF_NumInputs(TF_OpKernelContext *context);
int TF_NumOutputs(TF_OpKernelContext *context);
void TF_GetInput(TF_OpKernelContext *context, int index, TF_Tensor **out_tensor, TF_Status *status);
pd_dtype TF_ExpectedOutputDataType(TF_OpKernelContext *context, int index);
TF_Tensor *TF_AllocateOutput(TF_OpKernelContext *context, int index, pd_dtype dtype, const int64_t *shape,
                             int rank, size_t size, TF_Status *status);

#pragma GCC visibility pop
