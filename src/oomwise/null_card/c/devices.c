// What the runtime and the driver say about a device, and how the driver's functions are looked up.
#include "card.h"

#include <dlfcn.h>

// `attribute` is its cudaDeviceAttr. The offsets are in cudaDeviceProp, whose layout changed in CUDA 13; 0 if absent.
typedef struct { int attribute, offset_12, offset_13, value; } Property;
#define PROPERTIES_BYTES_12 1032
#define PROPERTIES_BYTES_13 1008
#define UUID_OFFSET 256
#define MEMORY_OFFSET 288

// Returns false past the last. Those that the architecture does not decide are an A100's.
static bool property_of(int device, size_t index, Property *property) {
    int architecture = card()->architecture, major = architecture / 10, minor = architecture % 10;
    int shared_kib = architecture == 80 ? 163 : major == 9 || major == 10 ? 227 : major >= 8 ? 99 : minor ? 64 : 96;
    int threads = architecture == 75 ? 1024 : shared_kib == 99 ? 1536 : 2048;
    const Property properties[] = {
        {1, 320, 320, 1024},                       // maxThreadsPerBlock
        {2, 324, 324, 1024},                       // maxThreadsDim[0]
        {3, 328, 328, 1024},                       // maxThreadsDim[1]
        {4, 332, 332, 64},                         // maxThreadsDim[2]
        {5, 336, 336, INT32_MAX},                  // maxGridSize[0]
        {6, 340, 340, 65535},                      // maxGridSize[1]
        {7, 344, 344, 65535},                      // maxGridSize[2]
        {8, 296, 296, 48 << 10},                   // sharedMemPerBlock
        {10, 308, 308, 32},                        // warpSize
        {12, 304, 304, 65536},                     // regsPerBlock
        {13, 0, 0, 1410000},                       // clockRate
        {16, 388, 384, card()->processors},        // multiProcessorCount
        {33, 584, 568, physical_of(device)},       // pciBusID
        {36, 0, 0, 1215000},                       // memoryClockRate
        {37, 612, 592, 5120},                      // memoryBusWidth
        {38, 616, 596, 40 * MIB},                  // l2CacheSize
        {39, 624, 604, threads},                   // maxThreadsPerMultiProcessor
        {41, 604, 588, 1},                         // unifiedAddressing
        {75, 360, 360, major},                     // major
        {76, 364, 364, minor},                     // minor
        {81, 640, 624, (shared_kib + 1) << 10},    // sharedMemPerMultiprocessor
        {82, 648, 632, 65536},                     // regsPerMultiprocessor
        {95, 688, 668, 1},                         // cooperativeLaunch
        {97, 696, 672, shared_kib << 10},          // sharedMemPerBlockOptin
        {102, 0, 0, 1},                            // virtual memory management
        {106, 712, 688, threads / 64},             // maxBlocksPerMultiProcessor
        {115, 744, 720, 1},                        // memoryPoolsSupported
    };
    if (index >= sizeof properties / sizeof *properties) return false;
    *property = properties[index];
    return true;
}

static int check_device(int device) {
    NEEDS(start_driver());
    return device >= 0 && device < visible_devices() ? OK : fail(INVALID_DEVICE);
}

static int fill_properties(char *out, int device, bool is_12) {
    NEEDS(check_device(device));
    memset(out, 0, is_12 ? PROPERTIES_BYTES_12 : PROPERTIES_BYTES_13);
    describe(physical_of(device), out, (unsigned char *)out + UUID_OFFSET);
    memcpy(out + MEMORY_OFFSET, &card()->memory_bytes, sizeof(size_t));
    Property property;
    for (size_t index = 0; property_of(device, index, &property); index++)
        if (property.offset_12)
            memcpy(out + (is_12 ? property.offset_12 : property.offset_13), &property.value, sizeof(int));
    return OK;
}
API int cudaGetDeviceProperties_v2(char *out, int device) { return fill_properties(out, device, true); }
API int cudaGetDeviceProperties(char *out, int device) { return fill_properties(out, device, false); }

API int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    NEEDS(check_device(device));
    Property property;
    *value = 0;
    for (size_t index = 0; property_of(device, index, &property); index++)
        if (property.attribute == attribute) *value = property.value;
    return OK;
}
ALIAS(cuDeviceGetAttribute, cudaDeviceGetAttribute)

API int cudaGetDeviceCount(int *count) {
    int status = start_driver();
    return *count = visible_devices(), status;
}
API int cudaGetDevice(int *device) { return *device = current_device, start_driver(); }
API int cudaSetDevice(int device) {
    NEEDS(start_context(device));
    return current_device = device, OK;
}
API int cudaDeviceGetPCIBusId(char *text, int length, int device) {
    NEEDS(check_device(device));
    return snprintf(text, length, "0000:%02x:00.0", physical_of(device)), OK;
}
API int cudaDeviceCanAccessPeer(int *can) { return *can = 1, OK; }
IGNORE(cudaDeviceEnablePeerAccess)
API int cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, OK; }
API int cudaRuntimeGetVersion(int *version) { return *version = RUNTIME_VERSION, OK; }

// Unlike the runtime, the driver does not start by itself. A context's handle is its device's index plus one.
API int cuInit(void) { return start_driver(); }
ALIAS(cuDriverGetVersion, cudaDriverGetVersion)
API int cuDeviceGetCount(int *count) { return driver_is_started() ? cudaGetDeviceCount(count) : NOT_INITIALIZED; }
API int cuDeviceGet(int *handle, int device) {
    return *handle = device, driver_is_started() ? check_device(device) : NOT_INITIALIZED;
}
API int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    return *flags = 0, *is_active = has_context(device), OK;
}
API int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
    return *context = device + 1, start_context(device);
}
API int cuCtxGetCurrent(uintptr_t *context) {
    *context = has_context(current_device) ? current_device + 1 : 0;
    return driver_is_started() ? OK : NOT_INITIALIZED;
}
API int cuCtxSetCurrent(uintptr_t context) { return context ? cudaSetDevice(context - 1) : OK; }
ALIAS(cuCtxGetDevice, cudaGetDevice)
API int cuCtxGetLimit(size_t *value) { return *value = MIB, OK; }
IGNORE(cuCtxSetLimit) IGNORE(cuLogsRegisterCallback) IGNORE(cuLogsUnregisterCallback)

// NVRTC asks for the driver's private tables. It does without them, but crashes if it cannot ask.
API int cuGetExportTable(const void **table) { return *table = NULL, NOT_SUPPORTED; }

// torch looks up functions that it may never call, so an unknown one is found, and fails by name when it is called.
static char *unknown_names[1000];
#define UNKNOWN(n) static int unknown_##n(void) { return refuse(unknown_names[1##n - 1000], NOT_SUPPORTED); }
#define ADDRESS(n) unknown_##n,
#define TEN(f, n) f(n##0) f(n##1) f(n##2) f(n##3) f(n##4) f(n##5) f(n##6) f(n##7) f(n##8) f(n##9)
#define HUNDRED(f, n)                                                                                       \
    TEN(f, n##0)                                                                                            \
    TEN(f, n##1) TEN(f, n##2) TEN(f, n##3) TEN(f, n##4) TEN(f, n##5) TEN(f, n##6) TEN(f, n##7) TEN(f, n##8) \
        TEN(f, n##9)
#define THOUSAND(f)                                                                                                 \
    HUNDRED(f, 0)                                                                                                   \
    HUNDRED(f, 1) HUNDRED(f, 2) HUNDRED(f, 3) HUNDRED(f, 4) HUNDRED(f, 5) HUNDRED(f, 6) HUNDRED(f, 7) HUNDRED(f, 8) \
        HUNDRED(f, 9)
THOUSAND(UNKNOWN)
static int (*const unknown_functions[])(void) = {THOUSAND(ADDRESS)};

API int cuGetProcAddress(const char *name, void **function) {
    *function = dlsym(RTLD_DEFAULT, name);
    char *copy = *function ? NULL : strdup(name);
    for (int index = 0; index < 1000 && !*function; index++) {
        char *taken = __sync_val_compare_and_swap(&unknown_names[index], NULL, copy);
        if (!taken || !strcmp(taken, name)) *function = unknown_functions[index];
    }
    return *function ? OK : refuse(name, NOT_SUPPORTED);
}
API int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *missing) {
    if (missing) *missing = 0;
    return cuGetProcAddress(name, function);
}
API int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags,
                                         int *missing) {
    return cudaGetDriverEntryPoint(name, function, flags, missing);
}
ALIAS(cuGetProcAddress_v2, cudaGetDriverEntryPointByVersion)
