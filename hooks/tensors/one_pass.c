/* A tensor's summary in one pass over its memory, whatever its strides. summary.py defines the figures, and
 * computes the same with NumPy where this could not be compiled. layout.py writes the Walk. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "floats.h"

enum { PROJECTIONS = 8, COLUMNS = 272, ROWS = 128, BLOCK = ROWS * COLUMNS, BLOCK_WEIGHTS = 4093, AXES = 8 };
enum { FLOAT32, FLOAT16, BFLOAT16, BOOL, INT8, UINT8, INT16, /* The rest do not fit a float. */ INT32, INT64, FLOAT64 };
enum { LANES = 16, AT_ONCE = 4, AHEAD = 8, TILE = 16 };

typedef struct {
    int64_t kind, count, axes, length[AXES], stride[AXES];
} Walk;

typedef struct {
    double low, high, total, squares; /* On the way out, the last two become the mean and the norm. */
    uint64_t nans, infs;
    double sketch[PROJECTIONS];
} Figures;

static struct {
    double block[BLOCK_WEIGHTS][PROJECTIONS], row[ROWS], column[COLUMNS][PROJECTIONS];
} weights;
static float row_weight[ROWS], column_weight[PROJECTIONS][COLUMNS];

/* One block's elements in row-major order. The GIL guards both. */
static float narrow[BLOCK];
static double wide[BLOCK];

typedef float loose_float __attribute__((aligned(1))); /* NumPy allows arrays that are not aligned. */

/* Fills `narrow` or `wide` with `count` elements, from the one numbered `first`. */
FOR_EACH_PROCESSOR static void gather(const Walk *walk, const char *at, int64_t first, int count) {
    int64_t index[AXES], last = walk->axes - 1, step = walk->stride[last];
    for (int64_t axis = last; axis >= 0; first /= walk->length[axis--]) {
        index[axis] = first % walk->length[axis];
        at += index[axis] * walk->stride[axis];
    }
#define COPY(Type, into, converted, step)                    \
    for (int64_t i = from; i < to; i++) {                    \
        Type x;                                              \
        memcpy(&x, at + row * apart + i * (step), sizeof x); \
        into[done + row * run + i] = converted;              \
    }
#define CASE(kind, Type, into, converted)                                                     \
    case kind:                                                                                \
        for (int64_t from = 0, to; from < run; from = to) {                                   \
            to = rows > 1 ? Py_MIN(from + TILE, run) : run;                                   \
            for (int64_t row = 0; row < rows; row++) {                                        \
                if (step == sizeof(Type)) COPY(Type, into, converted, (int64_t)sizeof(Type))  \
                else COPY(Type, into, converted, step)                                        \
            }                                                                                 \
        }                                                                                     \
        break;
    int64_t apart = last ? walk->stride[last - 1] : 0;
    for (int64_t done = 0, run, rows; done < count; done += rows * run) {
        run = Py_MIN(count - done, walk->length[last] - index[last]);
        /* Neighbouring rows of a transposed tensor share their cache lines, so they are taken together. */
        rows = 1;
        if (last && run == walk->length[last] && llabs(apart) < llabs(step))
            rows = Py_MIN((count - done) / run, walk->length[last - 1] - index[last - 1]);
        switch (walk->kind) {
            CASE(FLOAT32, float, narrow, x)
            CASE(FLOAT16, uint16_t, narrow, from_half(x))
            CASE(BFLOAT16, uint16_t, narrow, from_bits((uint32_t)x << 16))
            CASE(BOOL, uint8_t, narrow, x != 0)
            CASE(INT8, int8_t, narrow, x)
            CASE(UINT8, uint8_t, narrow, x)
            CASE(INT16, int16_t, narrow, x)
            CASE(INT32, int32_t, wide, x)
            CASE(INT64, int64_t, wide, x)
            CASE(FLOAT64, double, wide, x)
        }
        at += (rows - 1) * apart + run * step;
        index[last] += run;
        if (last) index[last - 1] += rows - 1;
        for (int64_t axis = last; axis > 0 && index[axis] == walk->length[axis]; axis--) {
            at += walk->stride[axis - 1] - index[axis] * walk->stride[axis];
            index[axis] = 0;
            index[axis - 1]++;
        }
    }
}

static inline int is_plain(const Figures *f, double least) {
    return f->squares < INFINITY && (f->high > least || f->low < -least || (f->low == 0 && f->high == 0));
}

/* Both of the next two keep a running value for each column, so that their loops vectorise with no change
 * to the order of any sum. This one gives up at a NaN, an Inf, or squares that a float cannot hold. */
FOR_EACH_PROCESSOR static int quickly(const loose_float *restrict x, int count, Figures *f) {
    float low[COLUMNS], high[COLUMNS], total[COLUMNS], squares[COLUMNS], weighted[COLUMNS];
    int width = Py_MIN(COLUMNS, (count + LANES - 1) / LANES * LANES);
    for (int j = 0; j < width; j++) low[j] = high[j] = x[0], total[j] = squares[j] = weighted[j] = 0;

#define TAKE(rows, from, to)                                       \
    _Pragma("GCC unroll 1") for (long j = (from); j < (to); j++) {  \
        for (int i = 0; i < (rows); i++) {                         \
            float value = x[i * COLUMNS + j];                      \
            low[j] = low[j] < value ? low[j] : value;              \
            high[j] = high[j] > value ? high[j] : value;           \
            total[j] += value;                                     \
            squares[j] += value * value;                           \
            weighted[j] += value * row[i];                         \
        }                                                          \
    }
    const float *row = row_weight;
    for (; count >= AT_ONCE * COLUMNS; count -= AT_ONCE * COLUMNS, x += AT_ONCE * COLUMNS, row += AT_ONCE) {
        for (long from = 0; from < COLUMNS; from += LANES) {
            /* The processor does not look far enough ahead by itself. A prefetch past the end is harmless. */
            for (int i = 0; i < AT_ONCE; i++) __builtin_prefetch(x + AHEAD * COLUMNS + from * AT_ONCE + i * LANES);
            TAKE(AT_ONCE, from, from + LANES)
        }
    }
    for (; count >= COLUMNS; count -= COLUMNS, x += COLUMNS, row++) TAKE(1, 0, COLUMNS)
    TAKE(1, 0, count)

    double totals[LANES] = {0}, all_squares[LANES] = {0};
    float sketch[PROJECTIONS][LANES] = {{0}}, lows[LANES], highs[LANES];
    for (int l = 0; l < LANES; l++) lows[l] = low[l], highs[l] = high[l];
    for (int j = 0; j < width; j += LANES) {
#pragma GCC unroll 1
        for (int l = 0; l < LANES; l++) {
            lows[l] = lows[l] < low[j + l] ? lows[l] : low[j + l];
            highs[l] = highs[l] > high[j + l] ? highs[l] : high[j + l];
            totals[l] += total[j + l];
            all_squares[l] += squares[j + l];
            for (int k = 0; k < PROJECTIONS; k++) sketch[k][l] += weighted[j + l] * column_weight[k][j + l];
        }
    }
    Figures sum = {.low = INFINITY, .high = -INFINITY};
    for (int l = 0; l < LANES; l++) {
        sum.low = Py_MIN(sum.low, lows[l]);
        sum.high = Py_MAX(sum.high, highs[l]);
        sum.total += totals[l];
        sum.squares += all_squares[l];
        for (int k = 0; k < PROJECTIONS; k++) sum.sketch[k] += sketch[k][l];
    }
    *f = sum;
    return is_plain(f, 1e-12);
}

FOR_EACH_PROCESSOR static void with_care(const double *restrict x, int count, Figures *f) {
    double low[COLUMNS], high[COLUMNS], total[COLUMNS], squares[COLUMNS], weighted[COLUMNS];
    int width = Py_MIN(COLUMNS, count);
    uint64_t nans = 0, infs = 0;
    for (int j = 0; j < width; j++) low[j] = INFINITY, high[j] = -INFINITY, total[j] = squares[j] = weighted[j] = 0;
    for (const double *row = weights.row; count > 0; count -= COLUMNS, x += COLUMNS, row++) {
        for (int j = 0; j < Py_MIN(COLUMNS, count); j++) {
            double size = fabs(x[j]), value = size <= DBL_MAX ? x[j] : 0;
            double or_nan = size <= DBL_MAX ? x[j] : NAN;
            nans += size != size;
            infs += size > DBL_MAX;
            low[j] = or_nan < low[j] ? or_nan : low[j];
            high[j] = or_nan > high[j] ? or_nan : high[j];
            total[j] += value;
            squares[j] += value * value;
            weighted[j] += value * *row;
        }
    }
    Figures sum = {.low = INFINITY, .high = -INFINITY, .nans = nans, .infs = infs};
    for (int j = 0; j < width; j++) {
        sum.low = Py_MIN(sum.low, low[j]);
        sum.high = Py_MAX(sum.high, high[j]);
        sum.total += total[j];
        sum.squares += squares[j];
        for (int k = 0; k < PROJECTIONS; k++) sum.sketch[k] += weighted[j] * weights.column[j][k];
    }
    *f = sum;
}

static void of_block(const Walk *walk, const char *start, int64_t first, int count, Figures *f) {
    const loose_float *x = narrow;
    if (walk->kind == FLOAT32 && walk->axes == 1 && walk->stride[0] == sizeof(float)) {
        x = (const loose_float *)start + first;
    } else {
        gather(walk, start, first, count);
    }
    if (walk->kind < INT32) {
        if (quickly(x, count, f)) return;
        for (int i = 0; i < count; i++) wide[i] = x[i];
    }
    with_care(wide, count, f);
}

static PyObject *summarize(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 2 || !PyBytes_Check(args[1]) || PyBytes_GET_SIZE(args[1]) != sizeof(Walk) || !row_weight[0])
        return PyErr_Format(PyExc_TypeError, "summarize takes an address and a walk, after use_weights");
    const char *start = PyLong_AsVoidPtr(args[0]);
    if (PyErr_Occurred()) return NULL;
    const Walk *walk = (const Walk *)PyBytes_AS_STRING(args[1]);

    Figures f = {.low = INFINITY, .high = -INFINITY}, part;
    for (int64_t first = 0, block = 0; first < walk->count; first += BLOCK, block++) {
        of_block(walk, start, first, Py_MIN(BLOCK, walk->count - first), &part);
        f.low = Py_MIN(f.low, part.low);
        f.high = Py_MAX(f.high, part.high);
        f.total += part.total;
        f.squares += part.squares;
        f.nans += part.nans;
        f.infs += part.infs;
        for (int k = 0; k < PROJECTIONS; k++) f.sketch[k] += part.sketch[k] * weights.block[block % BLOCK_WEIGHTS][k];
        if (block % 1024 == 1023 && PyErr_CheckSignals()) return NULL; /* An expanded tensor may be vast. */
    }
    uint64_t finite = walk->count - f.nans - f.infs;
    if (!finite) f.low = f.high = NAN;
    else if (!is_plain(&f, 1e-140)) Py_RETURN_NONE;
    f.total = finite ? f.total / finite : NAN;
    f.squares = sqrt(f.squares);
    return PyBytes_FromStringAndSize((const char *)&f, sizeof f);
}

static PyObject *use_weights(PyObject *module, PyObject *packed) {
    if (!PyBytes_Check(packed) || PyBytes_GET_SIZE(packed) != sizeof weights)
        return PyErr_Format(PyExc_ValueError, "these are not a summary's weights; reinstall opscope");
    memcpy(&weights, PyBytes_AS_STRING(packed), sizeof weights);
    for (int i = 0; i < ROWS; i++) row_weight[i] = weights.row[i];
    for (int j = 0; j < COLUMNS; j++)
        for (int k = 0; k < PROJECTIONS; k++) column_weight[k][j] = weights.column[j][k];
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"summarize", (PyCFunction)(void (*)(void))summarize, METH_FASTCALL, NULL},
    {"use_weights", use_weights, METH_O, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "one_pass", .m_methods = methods};

PyMODINIT_FUNC PyInit_one_pass(void) { return PyModuleDef_Init(&definition); }
