/* The highest of a result's errors, each as a multiple of its allowance, in one pass. errors.py defines that,
 * and computes the same with NumPy where this could not be compiled. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "../../tensors/floats.h"

enum { FLOAT32, FLOAT16, BFLOAT16 }; /* As in errors.py. */
enum { LANES = 16, CHUNK = 1024 };

/* The next two keep a running value for each lane, so that their loops vectorise. */
FOR_EACH_PROCESSOR static double sum_of_squares(const double *x, Py_ssize_t count) {
    double sums[LANES] = {0}, sum = 0;
    for (; count >= LANES; count -= LANES, x += LANES)
        for (int l = 0; l < LANES; l++) sums[l] += x[l] * x[l];
    for (int l = 0; l < count; l++) sums[l] += x[l] * x[l];
    for (int l = 0; l < LANES; l++) sum += sums[l];
    return sum;
}

FOR_EACH_PROCESSOR static void raise_highest(
    double *restrict highest, int kind, const void *got, const double *expected, int count, double relative,
    double floor
) {
    float values[CHUNK];
    const uint16_t *halves = got;
    if (kind == FLOAT32) memcpy(values, got, count * sizeof(float));
    if (kind == FLOAT16) for (int i = 0; i < count; i++) values[i] = from_half(halves[i]);
    if (kind == BFLOAT16) for (int i = 0; i < count; i++) values[i] = from_bits((uint32_t)halves[i] << 16);
    for (int i = 0; i < count; i++) {
        double ratio = fabs(values[i] - expected[i]) / (relative * fabs(expected[i]) + floor);
        ratio = ratio == ratio ? ratio : INFINITY;
        highest[i] = highest[i] > ratio ? highest[i] : ratio;
    }
}

static int is_matrix(const Py_buffer *view, Py_ssize_t itemsize) {
    return view->ndim == 2 && view->itemsize == itemsize && view->strides[1] == itemsize &&
           ((uintptr_t)view->buf | view->strides[0]) % itemsize == 0;
}

/* Infinite if anything is not finite, or if a row's sum of squares reaches `most_squares`. */
static double of_rows(
    int kind, const Py_buffer *got, const Py_buffer *expected, double relative, double floor, double neighbours,
    double most_squares
) {
    double highest[CHUNK] = {0}, result = 0;
    Py_ssize_t length = got->shape[1];
    for (Py_ssize_t row = 0; row < got->shape[0]; row++) {
        const char *given = (const char *)got->buf + row * got->strides[0];
        const double *wanted = (const double *)((const char *)expected->buf + row * expected->strides[0]);
        double squares = neighbours ? sum_of_squares(wanted, length) : 0;
        if (!(squares < most_squares)) return INFINITY;
        double least = floor + neighbours * sqrt(squares / length);
        for (Py_ssize_t at = 0; at < length; at += CHUNK)
            raise_highest(highest, kind, given + at * got->itemsize, wanted + at, Py_MIN(CHUNK, length - at), relative, least);
    }
    for (int i = 0; i < CHUNK; i++) result = Py_MAX(result, highest[i]);
    return result;
}

static PyObject *highest_ratio(PyObject *module, PyObject *args) {
    PyObject *got_rows, *expected_rows;
    int kind;
    double relative, floor, neighbours, most_squares, result = INFINITY;
    if (!PyArg_ParseTuple(args, "iOOdddd", &kind, &got_rows, &expected_rows, &relative, &floor, &neighbours, &most_squares))
        return NULL;
    Py_buffer got, expected;
    if (PyObject_GetBuffer(got_rows, &got, PyBUF_STRIDES)) return NULL;
    if (PyObject_GetBuffer(expected_rows, &expected, PyBUF_STRIDES)) {
        PyBuffer_Release(&got);
        return NULL;
    }
    if (kind >= FLOAT32 && kind <= BFLOAT16 && is_matrix(&got, kind == FLOAT32 ? 4 : 2) && is_matrix(&expected, 8) &&
        got.shape[0] == expected.shape[0] && got.shape[1] == expected.shape[1])
        result = of_rows(kind, &got, &expected, relative, floor, neighbours, most_squares);
    PyBuffer_Release(&got);
    PyBuffer_Release(&expected);
    return PyFloat_FromDouble(result);
}

static PyMethodDef methods[] = {{"highest_ratio", highest_ratio, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "highest_ratio", .m_methods = methods};

PyMODINIT_FUNC PyInit_highest_ratio(void) { return PyModuleDef_Init(&definition); }
