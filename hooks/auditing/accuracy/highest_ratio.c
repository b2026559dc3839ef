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

/* As in `Allowance`. A row whose sum of squares reaches `most_squares` may hold a mask. */
typedef struct {
    double relative, floor, neighbours, of_scale, ceiling, most_squares;
} Factors;

FOR_EACH_PROCESSOR static void as_floats(float *restrict values, int kind, const void *restrict got, int count) {
    const uint16_t *halves = got;
    if (kind == FLOAT32) memcpy(values, got, count * sizeof(float));
    if (kind == FLOAT16) for (int i = 0; i < count; i++) values[i] = from_half(halves[i]);
    if (kind == BFLOAT16) for (int i = 0; i < count; i++) values[i] = from_bits((uint32_t)halves[i] << 16);
}

/* The next two keep a running value for each lane, so that their loops vectorise. */
FOR_EACH_PROCESSOR static double sum_of_squares(const double *x, Py_ssize_t count) {
    double sums[LANES] = {0}, sum = 0;
    for (; count >= LANES; count -= LANES, x += LANES) {
#pragma GCC unroll 1
        for (int l = 0; l < LANES; l++) sums[l] += x[l] * x[l];
    }
    for (int l = 0; l < count; l++) sums[l] += x[l] * x[l];
    for (int l = 0; l < LANES; l++) sum += sums[l];
    return sum;
}

FOR_EACH_PROCESSOR static void raise_highest(
    double *restrict highest, int kind, const void *got, const double *expected, const double *scale, int count,
    Factors f
) {
    float values[CHUNK];
    double allowed[CHUNK];
    as_floats(values, kind, got, count);
    for (int i = 0; i < count; i++) allowed[i] = f.relative * fabs(expected[i]) + f.floor;
    if (f.of_scale) {
        for (int i = 0; i < count; i++) {
            double inherited = f.of_scale * scale[i], both = sqrt(allowed[i] * allowed[i] + inherited * inherited);
            allowed[i] = Py_MAX(allowed[i], Py_MIN(both, f.ceiling));
        }
    }
    for (int i = 0; i < count; i++) {
        double ratio = fabs(values[i] - expected[i]) / allowed[i];
        highest[i] = Py_MAX(highest[i], ratio == ratio ? ratio : INFINITY);
    }
}

static const void *at(const Py_buffer *rows, Py_ssize_t row, Py_ssize_t column) {
    return (const char *)rows->buf + row * rows->strides[0] + column * rows->itemsize;
}

static double of_rows(int kind, const Py_buffer *got, const Py_buffer *expected, const Py_buffer *scale, Factors f) {
    double highest[CHUNK] = {0}, result = 0, floor = f.floor;
    Py_ssize_t length = got->shape[1];
    for (Py_ssize_t row = 0; row < got->shape[0]; row++) {
        double squares = f.neighbours ? sum_of_squares(at(expected, row, 0), length) : 0;
        if (!(squares < f.most_squares)) return INFINITY;
        f.floor = floor + f.neighbours * sqrt(squares / length);
        for (Py_ssize_t from = 0; from < length; from += CHUNK) {
            int count = Py_MIN(CHUNK, length - from);
            raise_highest(highest, kind, at(got, row, from), at(expected, row, from), at(scale, row, from), count, f);
        }
    }
    for (int i = 0; i < CHUNK; i++) result = Py_MAX(result, highest[i]);
    return result;
}

/* Whether `rows` is a matrix in the shape of `like`, whose rows are aligned and have no gaps. */
static int is_plain(const Py_buffer *rows, Py_ssize_t itemsize, const Py_buffer *like) {
    return rows->ndim == 2 && rows->shape[0] == like->shape[0] && rows->shape[1] == like->shape[1] &&
           rows->itemsize == itemsize && rows->strides[1] == itemsize &&
           ((uintptr_t)rows->buf | rows->strides[0]) % itemsize == 0;
}

static PyObject *highest_ratio(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    Factors f;
    int kind;
    if (!PyArg_ParseTuple(args, "iOOO(dddddd)", &kind, arrays, arrays + 1, arrays + 2, &f.relative, &f.floor,
                          &f.neighbours, &f.of_scale, &f.ceiling, &f.most_squares))
        return NULL;
    Py_buffer views[3], *got = views, *expected = views + 1, *scale = views + 2;
    int taken = 0;
    while (taken < 3 && !PyObject_GetBuffer(arrays[taken], views + taken, PyBUF_STRIDES)) taken++;
    PyObject *result = NULL;
    if (taken == 3) {
        int fit = is_plain(got, kind == FLOAT32 ? 4 : 2, got) && is_plain(expected, 8, got) && is_plain(scale, 8, got);
        result = PyFloat_FromDouble(fit ? of_rows(kind, got, expected, scale, f) : INFINITY);
    }
    while (taken) PyBuffer_Release(views + --taken);
    return result;
}

static PyMethodDef methods[] = {{"highest_ratio", highest_ratio, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "highest_ratio", .m_methods = methods};

PyMODINIT_FUNC PyInit_highest_ratio(void) { return PyModuleDef_Init(&definition); }
