#include "client/tensorflow/tf_api.h"

#include <dlfcn.h>
#include <stdio.h>

#define FOR_EACH_FUNCTION(X)                         \
  X(TF_NewStatus)                                    \
  X(TF_DeleteStatus)                                 \
  X(TF_SetStatus)                                    \
  X(TF_GetCode)                                      \
  X(TF_DataTypeSize)                                 \
  X(TF_DeleteTensor)                                 \
  X(TF_TensorType)                                   \
  X(TF_NumDims)                                      \
  X(TF_Dim)                                          \
  X(TF_TensorElementCount)                           \
  X(TF_TensorData)                                   \
  X(TF_NewOpDefinitionBuilder)                       \
  X(TF_OpDefinitionBuilderAddInput)                  \
  X(TF_OpDefinitionBuilderAddOutput)                 \
  X(TF_OpDefinitionBuilderAddAttr)                   \
  X(TF_OpDefinitionBuilderSetIsStateful)             \
  X(TF_OpDefinitionBuilderSetShapeInferenceFunction) \
  X(TF_ShapeInferenceContextSetUnknownShape)         \
  X(TF_RegisterOpDefinition)                         \
  X(TF_NewKernelBuilder)                             \
  X(TF_RegisterKernelBuilder)                        \
  X(TF_OpKernelConstruction_Failure)                 \
  X(TF_OpKernelConstruction_GetAttrSize)             \
  X(TF_OpKernelConstruction_GetAttrInt64)            \
  X(TF_OpKernelConstruction_GetAttrString)           \
  X(TF_OpKernelConstruction_GetAttrStringList)       \
  X(TF_OpKernelContext_Failure)                      \
  X(TF_NumInputs)                                    \
  X(TF_NumOutputs)                                   \
  X(TF_GetInput)                                     \
  X(TF_ExpectedOutputDataType)                       \
  X(TF_AllocateOutput)

#define DEFINE_POINTER(name) __typeof__(name) name;
FOR_EACH_FUNCTION(DEFINE_POINTER)
DEFINE_POINTER(pd_tf_set_is_communication)

#define NAME_AND_POINTER(name) {#name, (void **)&(name)},
static const struct {
  const char *name;
  void **pointer;
} functions[] = {FOR_EACH_FUNCTION(NAME_AND_POINTER)};

static bool report_failure(const char *missing) {
  fprintf(stderr, "paramd's ops need TensorFlow 2.15 or later, and this process lacks its %s\n", missing);
  return false;
}

// Python loads TensorFlow's libraries privately, so their functions are not in the global scope.
bool pd_tf_find_functions(void) {
  static const char library_name[] = "libtensorflow_framework.so.2";
  void *library = dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return report_failure(library_name);
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
    *functions[i].pointer = dlsym(library, functions[i].name);
    if (!*functions[i].pointer) return report_failure(functions[i].name);
  }
  pd_tf_set_is_communication =
      dlsym(library, "_ZN10tensorflow12OpDefBuilder29SetIsDistributedCommunicationEv");
  return true;
}
