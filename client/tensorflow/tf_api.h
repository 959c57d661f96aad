// The part of TensorFlow's stable C interface that the op library calls. It is declared here, and found
// at run time, so that neither the build nor the wheel depends on TensorFlow.
//
// TensorFlow numbers its types and status codes as paramd.h does, so those enums stand in for its own.
#pragma once

#include "client/lib/paramd.h"

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;

// Sets the pointers below, on the thread that loads the op library. Returns false, and says why on standard
// error, if the process has no TensorFlow with all of these functions.
bool pd_tf_find_functions(void);

// ---- Statuses ----

extern TF_Status *(*TF_NewStatus)(void);
extern void (*TF_DeleteStatus)(TF_Status *status);
extern void (*TF_SetStatus)(TF_Status *status, pd_code code, const char *message);
extern pd_code (*TF_GetCode)(const TF_Status *status);

// ---- Tensors ----

extern size_t (*TF_DataTypeSize)(pd_dtype dtype);  // 0 unless its elements are plain numbers

// It drops only the reference. A kernel's inputs and outputs live until the kernel returns.
extern void (*TF_DeleteTensor)(TF_Tensor *tensor);
extern pd_dtype (*TF_TensorType)(const TF_Tensor *tensor);
extern int (*TF_NumDims)(const TF_Tensor *tensor);
extern int64_t (*TF_Dim)(const TF_Tensor *tensor, int index);
extern int64_t (*TF_TensorElementCount)(const TF_Tensor *tensor);
extern void *(*TF_TensorData)(const TF_Tensor *tensor);

// ---- Registering ----

extern TF_OpDefinitionBuilder *(*TF_NewOpDefinitionBuilder)(const char *op_name);
extern void (*TF_OpDefinitionBuilderAddInput)(TF_OpDefinitionBuilder *builder, const char *spec);
extern void (*TF_OpDefinitionBuilderAddOutput)(TF_OpDefinitionBuilder *builder, const char *spec);
extern void (*TF_OpDefinitionBuilderAddAttr)(TF_OpDefinitionBuilder *builder, const char *spec);
extern void (*TF_OpDefinitionBuilderSetIsStateful)(TF_OpDefinitionBuilder *builder, bool is_stateful);
extern void (*TF_OpDefinitionBuilderSetShapeInferenceFunction)(TF_OpDefinitionBuilder *builder,
                                                               void (*infer)(TF_ShapeInferenceContext *,
                                                                             TF_Status *));
extern void (*TF_ShapeInferenceContextSetUnknownShape)(TF_ShapeInferenceContext *context, TF_Status *status);
extern void (*TF_RegisterOpDefinition)(TF_OpDefinitionBuilder *builder, TF_Status *status);

extern TF_KernelBuilder *(*TF_NewKernelBuilder)(const char *op_name, const char *device,
                                                void *(*create)(TF_OpKernelConstruction *),
                                                void (*compute)(void *, TF_OpKernelContext *),
                                                void (*destroy)(void *));
extern void (*TF_RegisterKernelBuilder)(const char *kernel_name, TF_KernelBuilder *builder,
                                        TF_Status *status);

// The one function from beyond the C interface: the method OpDefBuilder::SetIsDistributedCommunication, on
// the object that a TF_OpDefinitionBuilder is. It is NULL in a TensorFlow that lacks it.
extern void *(*pd_tf_set_is_communication)(TF_OpDefinitionBuilder *builder);

// ---- Making a kernel ----

extern void (*TF_OpKernelConstruction_Failure)(TF_OpKernelConstruction *construction, TF_Status *status);
extern void (*TF_OpKernelConstruction_GetAttrSize)(TF_OpKernelConstruction *construction, const char *attr,
                                                   int32_t *out_list_size, int32_t *out_total_size,
                                                   TF_Status *status);
extern void (*TF_OpKernelConstruction_GetAttrInt64)(TF_OpKernelConstruction *construction, const char *attr,
                                                    int64_t *out_value, TF_Status *status);
extern void (*TF_OpKernelConstruction_GetAttrString)(TF_OpKernelConstruction *construction, const char *attr,
                                                     char *out_bytes, size_t capacity, TF_Status *status);
extern void (*TF_OpKernelConstruction_GetAttrStringList)(TF_OpKernelConstruction *construction,
                                                         const char *attr, char **out_values,
                                                         size_t *out_sizes, int max_values, void *storage,
                                                         size_t storage_size, TF_Status *status);

// ---- Running a kernel ----

extern void (*TF_OpKernelContext_Failure)(TF_OpKernelContext *context, TF_Status *status);
extern int (*TF_NumInputs)(TF_OpKernelContext *context);
extern int (*TF_NumOutputs)(TF_OpKernelContext *context);
extern void (*TF_GetInput)(TF_OpKernelContext *context, int index, TF_Tensor **out_tensor, TF_Status *status);
extern pd_dtype (*TF_ExpectedOutputDataType)(TF_OpKernelContext *context, int index);
extern TF_Tensor *(*TF_AllocateOutput)(TF_OpKernelContext *context, int index, pd_dtype dtype,
                                       const int64_t *shape, int rank, size_t size, TF_Status *status);
