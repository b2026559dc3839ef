/* Reader.read for the commonest case: the summary alone, of an ordinary PyTorch tensor on the host. Any other
 * case goes to the reader itself. Only a speed-up: reading is a quarter of the Python that a capture runs. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

enum { TENSOR, PARAMETER, LAYOUT_OF, SUMMARIZE, ENTRY, OTHERWISE, CONTEXT }; /* What the first argument holds. */
enum { INTERCEPTOR = 1, GIVEN, MOMENT, PRODUCER, PRODUCER_IDS, ARGUMENTS };  /* The others, as in Reader.read. */
enum { SHAPE, STRIDES, DTYPE, WALK };                                        /* As in Layout. */

#define NAMES(X)                                                                                          \
    X(is_cpu) X(is_neg) X(shape) X(stride) X(dtype) X(data_ptr) X(requires_grad) X(strides) X(device) X(cpu) \
    X(producer) X(producer_ids) X(_summary) X(_stored) X(storage_offset)
#define DECLARE(name) static PyObject *s_##name;
NAMES(DECLARE)

/* As in interceptor.py: below this, the address may be only an offset into memory that is gone. */
static const unsigned long long SURELY_REAL = 1ULL << 40, WIDEST_ELEMENT = 8;

/* Takes the reference to `value`, which may be NULL. */
static int is(PyObject *value, PyObject *wanted) {
    Py_XDECREF(value);
    return value == wanted;
}

/* A Python that was not built position-independent, as Debian's is not, has its heap at low addresses. */
static int is_real(PyObject *tensor, PyObject *address) {
    unsigned long long at = PyLong_AsUnsignedLongLongMask(address);
    if (at >= SURELY_REAL) return !PyErr_Occurred();
    PyObject *offset = PyObject_CallMethodNoArgs(tensor, s_storage_offset);
    int is_past_it = offset && at > WIDEST_ELEMENT * PyLong_AsUnsignedLongLongMask(offset);
    Py_XDECREF(offset);
    return is_past_it;
}

/* A new reference. NULL with no error set if the case is not the common one. */
static PyObject *quickly(PyObject *const *context, PyObject *const *args) {
    PyObject *tensor = args[GIVEN], *type = (PyObject *)Py_TYPE(tensor), *entry = NULL;
    PyObject *key[3] = {NULL}, *layout = NULL, *address = NULL, *summary = NULL, *requires_grad = NULL, *row = NULL;
    if ((type != context[TENSOR] && type != context[PARAMETER]) || !is(PyObject_GetAttr(tensor, s_is_cpu), Py_True) ||
        !is(PyObject_CallMethodNoArgs(tensor, s_is_neg), Py_False) || !(key[0] = PyObject_GetAttr(tensor, s_shape)) ||
        !(key[1] = PyObject_CallMethodNoArgs(tensor, s_stride)) || !(key[2] = PyObject_GetAttr(tensor, s_dtype)) ||
        !(layout = PyObject_Vectorcall(context[LAYOUT_OF], key, 3, NULL)) || !PyTuple_Check(layout) ||
        !(address = PyObject_CallMethodNoArgs(tensor, s_data_ptr)) || !is_real(tensor, address))
        goto done;

    PyObject *walk = PyTuple_GET_ITEM(layout, WALK), *earlier = PyDict_GetItem(args[MOMENT], address);
    if (earlier && PyObject_RichCompareBool(PyTuple_GET_ITEM(PyTuple_GET_ITEM(earlier, 1), WALK), walk, Py_EQ) > 0)
        summary = PyObject_GetAttr(PyTuple_GET_ITEM(earlier, 0), s__summary);
    else
        summary = PyObject_Vectorcall(context[SUMMARIZE], (PyObject *[]){address, walk}, 2, NULL);
    if (!summary || summary == Py_None || !(requires_grad = PyObject_GetAttr(tensor, s_requires_grad)) ||
        !(entry = PyType_GenericAlloc((PyTypeObject *)context[ENTRY], 0)))
        goto done;

#define SET(name, value) PyObject_SetAttr(entry, s_##name, value)
    if (SET(shape, PyTuple_GET_ITEM(layout, SHAPE)) || SET(strides, PyTuple_GET_ITEM(layout, STRIDES)) ||
        SET(dtype, PyTuple_GET_ITEM(layout, DTYPE)) || SET(device, s_cpu) || SET(requires_grad, requires_grad) ||
        SET(producer, args[PRODUCER]) || SET(producer_ids, args[PRODUCER_IDS]) || SET(_summary, summary) ||
        SET(_stored, Py_None) || !(row = PyTuple_Pack(2, entry, layout)) || PyDict_SetItem(args[MOMENT], address, row))
        Py_CLEAR(entry);
    else
        PyObject_GC_UnTrack(entry); /* It holds only numbers and text, so it is no work for the collector. */
done:;
    PyObject *owned[] = {key[0], key[1], key[2], layout, address, summary, requires_grad, row};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(owned); i++) Py_XDECREF(owned[i]);
    return entry;
}

static PyObject *read_tensor(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != ARGUMENTS || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != CONTEXT ||
        !PyDict_Check(args[MOMENT]))
        return PyErr_Format(PyExc_TypeError, "read takes a context and the arguments of Reader.read");
    PyObject *const *context = &PyTuple_GET_ITEM(args[0], 0);
    PyObject *entry = quickly(context, args);
    if (entry) return entry;
    /* A sparse or nested tensor raises the one, and a symbolic shape the other. The reader knows what to do. */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError) && !PyErr_ExceptionMatches(PyExc_TypeError))
        return NULL;
    PyErr_Clear();
    return PyObject_Vectorcall(context[OTHERWISE], args + 1, given - 1, NULL);
}

static PyMethodDef methods[] = {{"read", (PyCFunction)(void (*)(void))read_tensor, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "quick_read", .m_methods = methods};

PyMODINIT_FUNC PyInit_quick_read(void) {
#define INTERN(name) \
    if (!(s_##name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    return PyModuleDef_Init(&definition);
}
