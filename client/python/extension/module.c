// The module paramd._extension, and its functions that need no Accesses.
#include "client/python/extension/accesses.h"
#include "client/python/extension/arrays.h"
#include "client/python/extension/blocking.h"
#include "client/python/extension/loans.h"

// commit(step's address, float32 rates, float64 factors, is_main_thread) returns a status's address, or 0.
static PyObject *commit(PD_UNUSED PyObject *module, PyObject *arguments) {
  PyObject *address, *result = NULL;
  Py_buffer rates, factors;
  int is_main_thread;
  if (!PyArg_ParseTuple(arguments, "Oy*y*p", &address, &rates, &factors, &is_main_thread)) return NULL;
  pd_staged_step *step = PyLong_AsVoidPtr(address);
  if (!PyErr_Occurred()) {
    pd_py_blocking blocking = pd_py_blocking_begin(is_main_thread);
    pd_status *status = pd_staged_step_commit(step, rates.buf, factors.buf);
    result = pd_py_blocking_end(blocking, status);
  }
  PyBuffer_Release(&rates);
  PyBuffer_Release(&factors);
  return result;
}

// The gradient of a concatenation gives each table some columns of a wide matrix. Such rows lie too far apart
// for the processor to fetch them ahead by itself.
static void copy_columns(const Py_buffer *view, char *to) {
  enum { ROWS_AHEAD = 16 };
  size_t count = (size_t)view->shape[0], stride = (size_t)view->strides[0];
  size_t row_size = (size_t)view->shape[1] * sizeof(float);
  const char *from = view->buf;
  for (size_t row = 0; row < count; row++) {
    size_t ahead = PD_MIN(row + ROWS_AHEAD, count - 1);
    __builtin_prefetch(from + ahead * stride);
    __builtin_prefetch(from + ahead * stride + row_size - 1);
    __builtin_prefetch(to + ahead * row_size);
    memcpy(to + row * row_size, from + row * stride, row_size);
  }
}

// copy_of_columns(array) returns a contiguous copy of some columns of a float32 matrix, or None for any other
// array.
static PyObject *copy_of_columns(PD_UNUSED PyObject *module, PyObject *array) {
  Py_buffer from = {0}, to = {0};
  size_t stride = 0;
  bool is_columns = pd_py_view_gradients(array, &from, &stride) && stride;
  PyObject *copy = is_columns ? pd_py_new_floats(from.shape, from.ndim) : NULL;
  if (copy && pd_py_view_floats(copy, true, &to)) {
    copy_columns(&from, to.buf);
  } else {
    Py_CLEAR(copy);
  }
  PyBuffer_Release(&to);
  PyBuffer_Release(&from);
  return copy || PyErr_Occurred() ? copy : pd_py_none();
}

static bool hash_string(PyObject *string, int64_t *out_key) {
  if (!PyUnicode_Check(string) && !PyBytes_Check(string)) {
    PyErr_Format(PyExc_TypeError, "string_keys takes only str and bytes, not %R", string);
    return false;
  }
  Py_ssize_t size;
  const char *text;
  if (PyUnicode_Check(string)) {
    text = PyUnicode_AsUTF8AndSize(string, &size);
  } else {
    text = PyBytes_AsString(string);
    size = PyBytes_Size(string);
  }
  if (text) *out_key = pd_string_key(text, (size_t)size);
  return text != NULL;
}

// string_keys(list of strings) returns a bytearray with an int64 for each.
static PyObject *string_keys(PD_UNUSED PyObject *module, PyObject *strings) {
  Py_ssize_t count = PyList_Size(strings), key_size = sizeof(int64_t);
  PyObject *keys = count < 0 ? NULL : PyByteArray_FromStringAndSize(NULL, count * key_size);
  for (Py_ssize_t index = 0; keys && index < count; index++) {
    int64_t *key = (int64_t *)PyByteArray_AsString(keys) + index;
    if (!hash_string(PyList_GetItem(strings, index), key)) Py_CLEAR(keys);
  }
  return keys;
}

PD_EXPORT PyObject *PyInit__extension(void);

PyObject *PyInit__extension(void) {
  static PyMethodDef functions[] = {
      {"from_lists", pd_py_from_lists, METH_VARARGS, NULL},
      {"commit", commit, METH_VARARGS, NULL},
      {"copy_of_columns", copy_of_columns, METH_O, NULL},
      {"string_keys", string_keys, METH_O, NULL},
      {0},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "paramd._extension", .m_size = -1,
                                   .m_methods = functions};
  PyObject *module = PyModule_Create(&definition);
  if (module && !(pd_py_loans_init(module) && pd_py_accesses_init())) Py_CLEAR(module);
  return module;
}
