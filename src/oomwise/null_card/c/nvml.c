// NVML, which sees every device and starts no driver. A device's handle is its index plus one.
#include "card.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_INSUFFICIENT_SIZE = 7 };

IGNORE(nvmlInit) IGNORE(nvmlInit_v2) IGNORE(nvmlInitWithFlags) IGNORE(nvmlShutdown)
API const char *nvmlErrorString(void) { return "not supported by the null card"; }
API int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, OK; }
API int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card()->devices, OK; }

API int nvmlDeviceGetHandleByIndex_v2(unsigned physical, uintptr_t *handle) {
    return *handle = physical + 1, physical < card()->devices ? OK : NVML_INVALID_ARGUMENT;
}
API int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *handle) {
    unsigned bus;
    return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, handle) : NVML_INVALID_ARGUMENT;
}

API int nvmlDeviceGetName(uintptr_t handle, char *name) {
    return describe(handle - 1, name, (unsigned char[16]){0}), OK;
}
API int nvmlDeviceGetUUID(uintptr_t handle, char *text) {
    unsigned char uuid[16];
    describe(handle - 1, (char[64]){0}, uuid);
    text += sprintf(text, "GPU");
    for (int index = 0; index < 16; index++)
        text +=
            sprintf(text, index == 0 || (index >= 4 && index <= 10 && index % 2 == 0) ? "-%02x" : "%02x", uuid[index]);
    return OK;
}

API int nvmlDeviceGetMemoryInfo(uintptr_t handle, uint64_t total_free_used[static 3]) {
    total_free_used[0] = card()->memory_bytes, total_free_used[2] = used_bytes(handle - 1);
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return OK;
}

// An entry begins with these two in every version. Later versions add eight bytes.
typedef struct { unsigned pid; uint64_t bytes; } ProcessInfo;
static int list_processes(uintptr_t handle, unsigned *count, char *entries, size_t entry_bytes) {
    Usage users[MOST_PROCESSES];
    unsigned room = *count;
    if ((*count = list_users(handle - 1, users)) > room) return NVML_INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < *count; index++)
        *(ProcessInfo *)memset(entries + index * entry_bytes, 0xff, entry_bytes) =
            (ProcessInfo){users[index].pid, users[index].bytes};
    return OK;
}
API int nvmlDeviceGetComputeRunningProcesses(uintptr_t handle, unsigned *count, char *entries) {
    return list_processes(handle, count, entries, sizeof(ProcessInfo));
}
API int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t handle, unsigned *count, char *entries) {
    return list_processes(handle, count, entries, sizeof(ProcessInfo) + 8);
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses_v2)
API int nvmlDeviceGetGraphicsRunningProcesses(uintptr_t handle, unsigned *count) { return *count = 0, OK; }
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetGraphicsRunningProcesses)
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlDeviceGetGraphicsRunningProcesses)

// torch insists that these exist, and does without their answers.
API int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
ALIAS(nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlDeviceGetNvLinkRemoteDeviceType)
IGNORE(nvmlDeviceGetGpuFabricInfoV)
