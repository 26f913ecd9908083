// Kernels, streams, events and graphs. No kernel runs, and time is counted in launches.
#include "card.h"

#include <time.h>

// A host that polls an event launches nothing, so a card that gets no work for this long catches up.
#define IDLE_S 1.0
#define MOST_CAPTURED_STREAMS 64

typedef struct { uint64_t done_at; bool was_captured; } Event;
typedef struct { unsigned x, y, z; } Dim3;

static uint64_t launches;
static void *captured[MOST_CAPTURED_STREAMS];
static int captured_count;
static unsigned long long capture_number;

int launch(void) {
    __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
    return start_context(current_device);
}

// Waiting for anything finishes all work, on every stream.
int synchronize(void) {
    __atomic_add_fetch(&launches, card()->lag_launches, __ATOMIC_RELAXED);
    return start_context(current_device);
}

static bool has_been_idle(void) {
    static _Thread_local uint64_t launches_seen;
    static _Thread_local double since_s;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double now_s = now.tv_sec + now.tv_nsec / 1e9;
    if (launches_seen != launches || !since_s) launches_seen = launches, since_s = now_s;
    return now_s - since_s > IDLE_S;
}

static bool is_captured(void *stream) {
    for (int index = 0; index < captured_count; index++)
        if (captured[index] == stream) return true;
    return false;
}

API int cudaEventCreate(Event **event) { return (*event = calloc(1, sizeof(Event))) ? OK : fail(OUT_OF_MEMORY); }
ALIAS(cudaEventCreateWithFlags, cudaEventCreate)
API int cudaEventDestroy(Event *event) { return free(event), OK; }
API int cudaEventRecord(Event *event, void *stream) {
    *event = (Event){launches + card()->lag_launches, is_captured(stream)};
    return OK;
}
ALIAS(cudaEventRecordWithFlags, cudaEventRecord)
API int cudaEventSynchronize(Event *event) {
    if (launches < event->done_at) launches = event->done_at;
    return OK;
}
API int cudaEventQuery(Event *event) {
    return launches >= event->done_at || has_been_idle() ? cudaEventSynchronize(event) : NOT_READY;
}
API int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, OK; }
ALIAS(cudaEventElapsedTime_v2, cudaEventElapsedTime)

API int cudaDeviceSynchronize(void) { return synchronize(); }
ALIAS(cudaStreamSynchronize, cudaDeviceSynchronize)
HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaStreamCreateWithPriority)
IGNORE(cudaStreamDestroy) IGNORE(cudaStreamQuery)
API int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0, OK; }
API int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, OK; }
API int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), OK; }
API int cudaStreamAddCallback(void *stream, void (*function)(void *, int, void *), void *data) {
    return function(stream, OK, data), OK;
}

// One graph is captured at a time. A stream joins it by waiting for one that is in it.
API int cudaStreamBeginCapture(void *stream) {
    captured[0] = stream, captured_count = 1, capture_number++;
    return OK;
}
API int cudaStreamWaitEvent(void *stream, Event *event) {
    if (captured_count && captured_count < MOST_CAPTURED_STREAMS && event->was_captured && !is_captured(stream))
        captured[captured_count++] = stream;
    return OK;
}
API int cudaStreamEndCapture(void *stream, void **graph) { return captured_count = 0, *graph = &capture_number, OK; }
API int cudaStreamIsCapturing(void *stream, int *status) { return *status = is_captured(stream), OK; }
API int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *number, void **graph) {
    if (number) *number = capture_number;
    if (graph) *graph = &capture_number;
    return cudaStreamIsCapturing(stream, status);
}
ALIAS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)
API int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { return *count = !nodes, OK; }
HANDLE(cudaGraphInstantiate) HANDLE(cudaGraphInstantiateWithFlags) HANDLE(cudaUserObjectCreate) IGNORE(cudaGraphDestroy)
IGNORE(cudaGraphExecDestroy) IGNORE(cudaGraphRetainUserObject) IGNORE(cudaUserObjectRelease)
IGNORE(cudaThreadExchangeStreamCaptureMode) LAUNCH(cudaGraphLaunch)

// What nvcc's code calls to register and launch kernels.
API void **__cudaRegisterFatBinary(void) { return new_handle(); }
API int __cudaPopCallConfiguration(Dim3 *grid, Dim3 *block, size_t *shared_bytes, void **stream) {
    *grid = *block = (Dim3){1, 1, 1}, *shared_bytes = 0, *stream = NULL;
    return OK;
}
IGNORE(__cudaPushCallConfiguration) IGNORE(__cudaRegisterFatBinaryEnd) IGNORE(__cudaUnregisterFatBinary)
IGNORE(__cudaRegisterFunction) IGNORE(__cudaRegisterVar) IGNORE(__cudaRegisterManagedVar) IGNORE(__cudaInitModule)
HANDLE(__cudaGetKernel) LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cudaLaunchKernelExC)
LAUNCH(cudaLaunchCooperativeKernel) LAUNCH(cudaMemcpyToSymbol) IGNORE(cudaFuncSetAttribute) HANDLE(cudaLibraryLoadData)
HANDLE(cudaLibraryGetKernel) IGNORE(cudaLibraryUnload) IGNORE(cudaKernelSetAttributeForDevice) IGNORE(cudaProfilerStart)
IGNORE(cudaProfilerStop)

typedef struct {
    size_t shared_bytes, constant_bytes, local_bytes;
    int most_threads, registers, ptx_version, binary_version, cache_mode, most_dynamic_shared_bytes;
} KernelAttributes;
// A card runs the newest code that it can of what torch was compiled for, and CUB knows no other version.
API int cudaFuncGetAttributes(KernelAttributes *attributes) {
    const int compiled[] = {COMPILED_ARCHITECTURES};
    int version = compiled[0];
    for (size_t index = 0; index < sizeof compiled / sizeof *compiled; index++)
        if (compiled[index] <= (int)card()->architecture) version = compiled[index];
    *attributes = (KernelAttributes){0, 0, 0, 1024, 32, version, version, 0, 48 << 10};
    return OK;
}
API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, OK; }
ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor)

// The driver's side of the same, for Triton and for kernels that torch compiles as it runs.
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessor)
ALIAS(cuOccupancyMaxActiveClusters, cudaOccupancyMaxActiveBlocksPerMultiprocessor)
API int cuFuncGetAttribute(int *value, int attribute) {
    enum { MOST_THREADS = 0, REGISTERS = 4 };
    return *value = attribute == MOST_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0, OK;
}
HANDLE(cuModuleLoad) HANDLE(cuModuleLoadData) HANDLE(cuModuleLoadDataEx) HANDLE(cuModuleGetFunction)
IGNORE(cuModuleUnload) IGNORE(cuFuncSetAttribute) IGNORE(cuFuncSetCacheConfig) IGNORE(cuTensorMapEncodeTiled)
IGNORE(cuTensorMapEncodeIm2col) LAUNCH(cuLaunchKernel) LAUNCH(cuLaunchKernelEx) LAUNCH(cuLaunchCooperativeKernel)
