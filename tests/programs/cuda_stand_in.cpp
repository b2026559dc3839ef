// Stands in for NVIDIA's driver, and runs the summary kernel on the CPU: each of its threads is a coroutine.
// A launch waits until the stream is synchronised or asked about, so a host that reads too soon is caught.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <ucontext.h>
#include <vector>

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[1024];
static void meet() { swapcontext(&threads[threadIdx.x], &scheduler); }

template <class To, class From> static To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static double shuffle_down(double value, int apart) {
    static double offered[1024];
    offered[threadIdx.x] = value;
    meet();
    value = threadIdx.x % 32 + apart < 32 ? offered[threadIdx.x + apart] : value;
    meet();
    return value;
}

static float half_as_float(unsigned bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                : ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    return bits >> 15 ? -size : size;
}

#define __device__ static
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
#define __syncthreads meet
#define __syncwarp meet
#define __threadfence()
#define __threadfence_system()
#define __ldg(at) (*(at))
#define __ldcg(at) (*(at))
#define __shfl_down_sync(mask, value, apart) shuffle_down(value, apart)
#define __longlong_as_double(bits) bits_as<double, long long>(bits)
#define __uint_as_float bits_as<float, unsigned>
#define atomicAdd(at, amount) ((*(at) += amount) - amount)
#define asm(...) value = half_as_float(bits)
#include "cuda_summary.cu"

struct Launch {
    Request request;
    unsigned blocks, threads;
};
static std::deque<Launch> queued;
static std::vector<bool> ended;

static void run_thread() {
    summarize(queued.front().request);
    ended[threadIdx.x] = true;
}

static void run_queued() {
    static char stacks[1024][1 << 14];
    for (; !queued.empty(); queued.pop_front()) {
        unsigned count = queued.front().threads;
        gridDim.x = queued.front().blocks;
        for (blockIdx.x = gridDim.x; blockIdx.x--;) {
            ended.assign(count, false);
            for (unsigned n = 0; n < count; n++) {
                getcontext(&threads[n]);
                threads[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
                threads[n].uc_link = &scheduler;
                makecontext(&threads[n], run_thread, 0);
            }
            while (ended != std::vector<bool>(count, true))
                for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
                    if (!ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
        }
    }
}

extern "C" {
int failure, loses_launches, contexts;  // For the tests to set and to read.

int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction() { return 0; }
int cuCtxPushCurrent_v2() { return contexts++, 0; }
int cuCtxPopCurrent_v2() { return contexts--, 0; }
int cuGetErrorString(int, const char **text) { return *text = "device-side assert triggered", 0; }
int cuMemAlloc_v2(void **at, size_t size) { return *at = memset(malloc(size), 0xff, size), failure; }
int cuMemHostAlloc(void **at, size_t size) { return cuMemAlloc_v2(at, size); }
int cuMemsetD8Async(void *at, unsigned char value, size_t size) { return memset(at, value, size), failure; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), failure; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) { return cuMemcpyHtoDAsync_v2(to, from, size); }
int cuStreamSynchronize() { return failure ? failure : (run_queued(), 0); }
int cuStreamQuery() { return cuStreamSynchronize(); }

int cuLaunchKernel(void *, unsigned blocks, unsigned, unsigned, unsigned count, unsigned, unsigned, unsigned,
                   void *, void **parameters) {
    if (!failure && !loses_launches) queued.push_back({*(Request *)parameters[0], blocks, count});
    return failure;
}
}
