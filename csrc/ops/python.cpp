// The Python module, which has a function for each kernel. It reads tensors through their Python methods, and so needs
// no PyTorch to build.
#include <Python.h>

#include <deque>

#include "export.h"

namespace fastfusion {
namespace {

struct PythonError {};  // one is set

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {
    if (!object) throw PythonError{};
  }
  Owned(Owned&& other) : object_(std::exchange(other.object_, nullptr)) {}
  ~Owned() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

template <class T>
T checked(T value) {
  if (value == T(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

template <class... Values>
[[noreturn]] void refuse(const char* format, Values... values) {
  PyErr_Format(PyExc_TypeError, format, values...);
  throw PythonError{};
}

// Set by `connect`.
PyObject *is_bfloat16_by_dtype, *thread_count;
decltype(Pool::fork) fork_threads;

template <class Visit>
void each_number(PyObject* sequence, Visit visit) {
  const Owned items(PySequence_Fast(sequence, "expected a sequence of ints"));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(static_cast<PyObject*>(items)); ++i) {
    visit(i, checked(PyLong_AsLongLong(PySequence_Fast_GET_ITEM(static_cast<PyObject*>(items), i))));
  }
}

// `copies` keeps alive what had to be copied.
Tensor read_tensor(PyObject* x, std::vector<Owned>& copies) {
  const auto name = PyUnicode_InternFromString;
  static PyObject *dtype = name("dtype"), *shape = name("shape"), *stride = name("stride"),
                  *data_ptr = name("data_ptr"), *is_neg = name("is_neg");
  if (Owned(PyObject_CallMethodNoArgs(x, is_neg)) == Py_True) {  // a view whose memory holds the opposite signs
    x = copies.emplace_back(PyObject_CallMethod(x, "resolve_neg", nullptr));
  }
  const Owned type(PyObject_GetAttr(x, dtype));
  PyObject* const is_bfloat16 = PyDict_GetItem(is_bfloat16_by_dtype, type);
  if (!is_bfloat16) {  // as from a saved-tensor hook that compresses
    refuse("the CPU kernels take float32 and bfloat16, but a tensor came back as %S", static_cast<PyObject*>(type));
  }
  Tensor tensor{{PyLong_AsVoidPtr(Owned(PyObject_CallMethodNoArgs(x, data_ptr))), is_bfloat16 == Py_True}, {}, {}, 1};
  each_number(Owned(PyObject_GetAttr(x, shape)), [&](Index axis, Index size) {
    tensor.elements *= size;
    if (axis < Tensor::kMostAxes) tensor.size[axis] = size;
  });
  each_number(Owned(PyObject_CallMethodNoArgs(x, stride)), [&](Index axis, Index step) {
    if (axis < Tensor::kMostAxes) tensor.stride[axis] = step;
  });
  if (tensor.elements && !tensor.data) refuse("the CPU kernels cannot read a %s without memory", Py_TYPE(x)->tp_name);
  return tensor;
}

void read(Argument& argument, Kind kind, PyObject* value, std::vector<Owned>& copies) {
  argument.is_none = kind == Kind::kTensorOrNone && value == Py_None;
  if (kind == Kind::kIndex) argument.index = checked(PyLong_AsLongLong(value));
  else if (kind == Kind::kReal) argument.real = checked(PyFloat_AsDouble(value));
  else if (kind == Kind::kIndices) each_number(value, [&](Index, Index item) { argument.indices.push_back(item); });
  else if (!argument.is_none) argument.tensor = read_tensor(value, copies);
}

PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t count) {
  const Kernel& kernel = *static_cast<const Kernel*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (size_t(count) != kernel.kinds.size()) refuse("%s takes %zu arguments", kernel.name, kernel.kinds.size());
    if (!thread_count) refuse("%s was called before `connect`", kernel.name);
    const std::unique_ptr<Argument[]> arguments(new Argument[count]);
    std::vector<Owned> copies;
    for (Py_ssize_t i = 0; i < count; ++i) read(arguments[i], kernel.kinds[i], values[i], copies);
    const Pool pool{fork_threads, fork_threads ? checked(PyLong_AsLong(Owned(PyObject_CallNoArgs(thread_count)))) : 1};
    PyThreadState* const state = PyEval_SaveThread();
    const bool done = unless_out_of_memory([&] { kernel.call(pool, arguments.get()); });
    PyEval_RestoreThread(state);
    if (!done) throw std::bad_alloc();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_Format(PyExc_MemoryError, "%s ran out of memory", kernel.name);
  }
  Py_RETURN_NONE;
}

PyObject* connect(PyObject*, PyObject* arguments) {
  PyObject *dtypes, *threads;
  unsigned long long address;
  if (!PyArg_ParseTuple(arguments, "O!OK", &PyDict_Type, &dtypes, &threads, &address)) return nullptr;
  Py_XSETREF(is_bfloat16_by_dtype, Py_NewRef(dtypes));
  Py_XSETREF(thread_count, Py_NewRef(threads));
  fork_threads = reinterpret_cast<decltype(Pool::fork)>(address);
  Py_RETURN_NONE;
}

PyObject* create_module() {
  static PyMethodDef methods[] = {
      {"connect", connect, METH_VARARGS,
       "Takes {dtype: whether it is bfloat16}, a function that gives the number of threads, and the address of "
       "GOMP_parallel, or 0 for one thread."},
      {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods, {}, {}, {}, {}};
  static std::deque<PyMethodDef> functions;  // Python keeps their addresses
  try {
    const Owned module(PyModule_Create(&definition));
    for (const Kernel* kernel : Kernel::all()) {
      functions.push_back({kernel->name, PyCFunction(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, nullptr});
      const Owned self(PyCapsule_New(const_cast<Kernel*>(kernel), nullptr, nullptr));
      checked(PyModule_AddObjectRef(module, kernel->name, Owned(PyCFunction_New(&functions.back(), self))));
    }
    return Py_NewRef(static_cast<PyObject*>(module));
  } catch (const PythonError&) {
    return nullptr;
  }
}

}  // namespace
}  // namespace fastfusion

// setup.py names it after the instruction set.
PyMODINIT_FUNC MODULE_INIT() { return fastfusion::create_module(); }
