/* The figures of a summary in one pass over float32 elements. summary.py defines them, and computes the same
 * in five NumPy passes where this could not be compiled. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <string.h>

enum { PROJECTIONS = 8, COLUMNS = 272, ROWS = 128, BLOCK_WEIGHTS = 4093 };

typedef struct {
    double block[BLOCK_WEIGHTS][PROJECTIONS], row[ROWS], column[COLUMNS][PROJECTIONS];
} Weights;

typedef struct {
    double low, high, total, squares, sketch[PROJECTIONS];
} Figures;

typedef float loose_float __attribute__((aligned(1))); /* NumPy allows arrays that are not aligned. */

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void add_block(const loose_float *restrict x, Py_ssize_t count, const Weights *weights,
                      const double *block_weight, Figures *figures) {
    /* One running value per column, so that the loops vectorise with no change to the order of any sum. */
    float low[COLUMNS], high[COLUMNS], total[COLUMNS] = {0}, squares[COLUMNS] = {0}, weighted[COLUMNS] = {0};
    int width = count < COLUMNS ? (int)count : COLUMNS;
    memcpy(low, x, width * sizeof(float));
    memcpy(high, x, width * sizeof(float));

#define TAKE(rows, columns)                               \
    for (int j = 0; j < (columns); j++) {                 \
        for (int i = 0; i < (rows); i++) {                \
            float value = x[i * COLUMNS + j];             \
            low[j] = value < low[j] ? value : low[j];     \
            high[j] = value > high[j] ? value : high[j];  \
            total[j] += value;                            \
            squares[j] += value * value;                  \
            weighted[j] += value * (float)row_weight[i];  \
        }                                                 \
    }
    const double *row_weight = weights->row;
    for (; count >= 4 * COLUMNS; count -= 4 * COLUMNS, x += 4 * COLUMNS, row_weight += 4) {
        /* The processor does not look far enough ahead by itself. A prefetch past the end is harmless. */
        for (int line = 0; line < 4 * COLUMNS; line += 16) __builtin_prefetch(x + 8 * COLUMNS + line);
        TAKE(4, COLUMNS)
    }
    for (; count >= COLUMNS; count -= COLUMNS, x += COLUMNS, row_weight++) TAKE(1, COLUMNS)
    TAKE(1, count)

    Figures sum = *figures;
    double sketch[PROJECTIONS] = {0};
    for (int j = 0; j < width; j++) {
        sum.low = low[j] < sum.low ? low[j] : sum.low;
        sum.high = high[j] > sum.high ? high[j] : sum.high;
        sum.total += total[j];
        sum.squares += squares[j];
        for (int k = 0; k < PROJECTIONS; k++) sketch[k] += weighted[j] * weights->column[j][k];
    }
    for (int k = 0; k < PROJECTIONS; k++) sum.sketch[k] += sketch[k] * block_weight[k];
    *figures = sum;
}

static PyObject *figures_of(PyObject *module, PyObject *args) {
    Py_buffer elements;
    const Weights *weights;
    Py_ssize_t weights_size, block;
    if (!PyArg_ParseTuple(args, "y*ny#", &elements, &block, &weights, &weights_size)) return NULL;
    if (weights_size != sizeof(Weights) || block < 0) {
        PyBuffer_Release(&elements);
        return PyErr_Format(PyExc_ValueError, "these are not a summary's weights; reinstall opscope");
    }
    Figures f = {.low = INFINITY, .high = -INFINITY};
    const loose_float *x = elements.buf;
    for (Py_ssize_t left = elements.len / sizeof(float), count; left; left -= count, x += count, block++) {
        count = left < ROWS * COLUMNS ? left : ROWS * COLUMNS;
        add_block(x, count, weights, weights->block[block % BLOCK_WEIGHTS], &f);
    }
    PyBuffer_Release(&elements);
    const double *s = f.sketch;
    return Py_BuildValue("dddd(dddddddd)", f.low, f.high, f.total, f.squares, s[0], s[1], s[2], s[3], s[4], s[5],
                         s[6], s[7]);
}

static PyMethodDef methods[] = {{"figures_of", figures_of, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "one_pass", .m_methods = methods};

PyMODINIT_FUNC PyInit_one_pass(void) { return PyModuleDef_Init(&definition); }
