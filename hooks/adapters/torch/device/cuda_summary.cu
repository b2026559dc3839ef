// A tensor's summary in one launch, written straight to the host's memory. summary.py defines the figures,
// layout.py writes the Walk, and cuda_summary.py the rest of the Request. NVRTC compiles this, with no headers.

typedef long long i64;
typedef unsigned long long u64;

enum { PROJECTIONS = 8, COLUMNS = 272, ROWS = 128, BLOCK = ROWS * COLUMNS, BLOCK_WEIGHTS = 4093, AXES = 8 };
enum { FLOAT32, FLOAT16, BFLOAT16, BOOL, INT8, UINT8, INT16, INT32, INT64 };
enum { LOW, HIGH, TOTAL, SQUARES, NANS, INFS, SKETCH, FIGURES = SKETCH + PROJECTIONS };
enum { THREADS = 2 * COLUMNS, WARPS = THREADS / 32, AT_ONCE = 8, TILE = THREADS * AT_ONCE };

struct Walk {
    i64 kind, count, axes, length[AXES], stride[AXES];
};
struct Weights {
    double block[BLOCK_WEIGHTS][PROJECTIONS], row[ROWS], column[COLUMNS][PROJECTIONS];
};
struct Scratch {  // One for each stream. It starts as zeros.
    u64 finished;
    double parts[THREADS][FIGURES];
};
struct Slot {
    double figures[FIGURES];
    u64 number;  // Written last, to say that the figures are there.
};
struct Request {
    const char *start;
    const Weights *weights;
    Scratch *scratch;
    volatile Slot *slot;
    u64 number;
    Walk walk;
};

#define INF __longlong_as_double(0x7ff0000000000000)

__device__ double merged(int figure, double a, double b) {
    return figure == LOW ? fmin(a, b) : figure == HIGH ? fmax(a, b) : a + b;
}

__device__ double nothing(int figure) { return figure == LOW ? INF : figure == HIGH ? -INF : 0; }

// Merges all the threads' figures into `all`, always in the same order, so equal tensors get equal summaries.
__device__ void merge(double *own, double *all) {
    __shared__ double of_warps[WARPS][FIGURES];
#pragma unroll 1
    for (int apart = 16; apart; apart /= 2) {
#pragma unroll
        for (int figure = 0; figure < FIGURES; figure++)
            own[figure] = merged(figure, own[figure], __shfl_down_sync(~0u, own[figure], apart));
    }
    if (threadIdx.x % 32 == 0) {
#pragma unroll
        for (int figure = 0; figure < FIGURES; figure++) of_warps[threadIdx.x / 32][figure] = own[figure];
    }
    __syncthreads();
    if (threadIdx.x < FIGURES) {
        double value = nothing(threadIdx.x);
        for (int warp = 0; warp < WARPS; warp++) value = merged(threadIdx.x, value, of_warps[warp][threadIdx.x]);
        all[threadIdx.x] = value;
    }
    __syncthreads();
}

__device__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Turns each of the elements' numbers into its offset in bytes. The numbers fit in 32 bits.
__device__ void follow(const Walk &walk, i64 *offset) {
    unsigned index[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) index[i] = offset[i], offset[i] = 0;
#pragma unroll 1
    for (int axis = walk.axes - 1; axis >= 0; axis--) {
        unsigned length = walk.length[axis];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) offset[i] += index[i] % length * walk.stride[axis], index[i] /= length;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) summarize(const Request request) {
    const Walk &walk = request.walk;
    const Weights &weights = *request.weights;
    double own[FIGURES];
#pragma unroll
    for (int figure = 0; figure < FIGURES; figure++) own[figure] = nothing(figure);
    unsigned nans = 0, infs = 0;

    // A thread keeps to one column. Tiles are small, so that even a small tensor is spread over the card.
    for (i64 tile = blockIdx.x; tile * TILE < walk.count; tile += gridDim.x) {
        i64 first = tile * TILE + threadIdx.x, offset[AT_ONCE];
        int left = walk.count - first < TILE ? walk.count - first : TILE;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) offset[i] = i * THREADS < left ? first + i * THREADS : 0;
        if (walk.axes == 1) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) offset[i] *= walk.stride[0];
        } else {
            follow(walk, offset);
        }

        // Nothing branches from here on, so that all the loads are under way together.
        double x[AT_ONCE], weighted = 0;
#define CASE(kind, Type, converted)                                       \
    case kind:                                                            \
        _Pragma("unroll") for (int i = 0; i < AT_ONCE; i++) {             \
            Type bits = __ldg((const Type *)(request.start + offset[i])); \
            x[i] = converted;                                             \
        }                                                                 \
        break;
        switch (walk.kind) {
            CASE(FLOAT32, float, bits)
            CASE(FLOAT16, unsigned short, from_half(bits))
            CASE(BFLOAT16, unsigned short, __uint_as_float((unsigned)bits << 16))
            CASE(BOOL, unsigned char, bits != 0)
            CASE(INT8, signed char, bits)
            CASE(UINT8, unsigned char, bits)
            CASE(INT16, short, bits)
            CASE(INT32, int, bits)
            default: CASE(INT64, i64, bits)
        }
        const double *row = weights.row + tile % (BLOCK / TILE) * (TILE / COLUMNS) + threadIdx.x / COLUMNS;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            bool is_there = i * THREADS < left, counts = is_there & (fabs(x[i]) < INF);
            nans += is_there & (x[i] != x[i]);
            infs += is_there & (fabs(x[i]) == INF);
            double value = counts ? x[i] : 0;
            own[LOW] = counts & (value < own[LOW]) ? value : own[LOW];
            own[HIGH] = counts & (value > own[HIGH]) ? value : own[HIGH];
            own[TOTAL] += value;
            own[SQUARES] += value * value;
            weighted += value * __ldg(row + 2 * i);
        }
        const double *block = weights.block[(unsigned)(tile / (BLOCK / TILE)) % BLOCK_WEIGHTS];
#pragma unroll
        for (int k = 0; k < PROJECTIONS; k++) own[SKETCH + k] += weighted * __ldg(block + k);
    }
#pragma unroll
    for (int k = 0; k < PROJECTIONS; k++) own[SKETCH + k] *= weights.column[threadIdx.x % COLUMNS][k];
    own[NANS] = nans, own[INFS] = infs;

    __shared__ double all[FIGURES];
    __shared__ bool is_last;
    merge(own, all);
    if (gridDim.x > 1) {  // The last block to finish merges the parts of them all.
        Scratch &scratch = *request.scratch;
        if (threadIdx.x < FIGURES) scratch.parts[blockIdx.x][threadIdx.x] = all[threadIdx.x];
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) is_last = atomicAdd(&scratch.finished, 1) == gridDim.x - 1;
        __syncthreads();
        if (!is_last) return;
        __threadfence();
#pragma unroll
        for (int figure = 0; figure < FIGURES; figure++)
            own[figure] = threadIdx.x < gridDim.x ? __ldcg(&scratch.parts[threadIdx.x][figure]) : nothing(figure);
        merge(own, all);
        if (threadIdx.x == 0) scratch.finished = 0;
    }

    if (threadIdx.x < 32) {
        int figure = threadIdx.x;
        if (figure < FIGURES) {
            double finite = walk.count - all[NANS] - all[INFS], value = all[figure];
            if (figure == TOTAL) value /= finite;
            if (figure == SQUARES) value = sqrt(value);
            if (figure <= TOTAL && !finite) value = __longlong_as_double(0x7ff8000000000000);
            request.slot->figures[figure] = figure == NANS || figure == INFS ? __longlong_as_double((i64)value) : value;
            __threadfence_system();
        }
        __syncwarp();
        if (figure == 0) request.slot->number = request.number;
    }
}
