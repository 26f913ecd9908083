// Device memory is address space of the host's that is hardly ever touched: only small copies really happen.
#include "card.h"

#include <pthread.h>
#include <sys/mman.h>

// A fixed place gives a job the same addresses in every run.
#define ARENA_ADDRESS ((void *)0x200000000000)
#define ARENA_BYTES ((size_t)1 << 44)
#define LARGEST_COPY_BYTES MIB

enum { RESERVED_NOW = 5, RESERVED_HIGH = 6, USED_NOW = 7, USED_HIGH = 8 };  // cudaMemPoolAttr
typedef enum { ALLOCATED, POOLED, ADDRESSES_ONLY } Kind;
typedef struct { char *start; size_t bytes; int device; Kind kind; } Range;

static char *arena;
static Range *ranges;  // by address
static size_t range_count, pool_bytes[MOST_DEVICES], pool_peak_bytes[MOST_DEVICES];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
static bool is_on_device(const void *address) { return arena && (size_t)((const char *)address - arena) < ARENA_BYTES; }

static bool map_arena(void) {
    char *mapped =
        mmap(ARENA_ADDRESS, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return refuse("device memory, since 16 TiB of address space was refused", false);
    madvise(mapped, ARENA_BYTES, MADV_NOHUGEPAGE);
    madvise(mapped, ARENA_BYTES, MADV_DONTDUMP);
    arena = mapped;
    return true;
}

// Takes the lowest addresses that are free. Returns NULL if there are none.
static char *add_range(size_t bytes, size_t alignment, Kind kind) {
    pthread_mutex_lock(&mutex);
    Range *grown = arena || map_arena() ? realloc(ranges, (range_count + 1) * sizeof(Range)) : NULL;
    char *start = NULL;
    if (grown) {
        size_t index = 0;
        for (ranges = grown, start = arena;; start = ranges[index].start + ranges[index].bytes, index++) {
            start = (char *)round_up((size_t)start, alignment);
            if (index == range_count || start + bytes <= ranges[index].start) break;
        }
        if (bytes > ARENA_BYTES || !is_on_device(start + bytes)) start = NULL;
        else {
            memmove(&ranges[index + 1], &ranges[index], (range_count++ - index) * sizeof(Range));
            ranges[index] = (Range){start, bytes, current_device, kind};
        }
    }
    pthread_mutex_unlock(&mutex);
    return start;
}

static int compare_to_range(const void *address, const void *entry) {
    const Range *range = entry;
    return (const char *)address < range->start ? -1 : (const char *)address >= range->start + range->bytes;
}

// Returns the range around an address, or an empty one.
static Range find_range(const void *address, bool removes) {
    pthread_mutex_lock(&mutex);
    Range *entry = ranges ? bsearch(address, ranges, range_count, sizeof(Range), compare_to_range) : NULL;
    Range range = entry ? *entry : (Range){0};
    if (entry && removes) memmove(entry, entry + 1, (ranges + --range_count - entry) * sizeof(Range));
    pthread_mutex_unlock(&mutex);
    return range;
}

static int allocate(void **address, size_t bytes, Kind kind) {
    NEEDS(start_context(current_device));
    size_t unit = kind == POOLED ? 512 : PAGE_BYTES;
    *address = NULL;
    if (!bytes) return OK;
    if (bytes > ARENA_BYTES || !take_memory(current_device, bytes = round_up(bytes, unit))) return fail(OUT_OF_MEMORY);
    if (!(*address = add_range(bytes, unit, kind))) {
        give_back_memory(current_device, bytes);
        return fail(NOT_SUPPORTED);
    }
    size_t pooled = kind == POOLED ? __atomic_add_fetch(&pool_bytes[current_device], bytes, __ATOMIC_SEQ_CST) : 0;
    if (pooled > pool_peak_bytes[current_device]) pool_peak_bytes[current_device] = pooled;
    return OK;
}

API int cudaMalloc(void **address, size_t bytes) { return allocate(address, bytes, ALLOCATED); }
API int cudaMallocAsync(void **address, size_t bytes) { return allocate(address, bytes, POOLED); }

API int cudaFreeAsync(void *address) {
    Range range = find_range(address, false);
    if (!range.bytes) return address ? fail(INVALID_VALUE) : start_context(current_device);
    if (range.kind == POOLED) __atomic_sub_fetch(&pool_bytes[range.device], range.bytes, __ATOMIC_SEQ_CST);
    else madvise(range.start, range.bytes, MADV_DONTNEED);
    if (range.kind != ADDRESSES_ONLY) give_back_memory(range.device, range.bytes);
    find_range(address, true);
    return OK;
}
API int cudaFree(void *address) { return synchronize(), cudaFreeAsync(address); }

API int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    NEEDS(start_context(current_device));
    *total_bytes = card()->memory_bytes;
    *free_bytes = *total_bytes - used_bytes(physical_of(current_device));
    return OK;
}

// cudaMallocAsync's pool, whose handle is its device's index plus one. It keeps nothing that was freed.
API int cudaDeviceGetDefaultMemPool(uintptr_t *pool, int device) { return *pool = device + 1, OK; }
API int cudaMemPoolGetAttribute(uintptr_t pool, int attribute, uint64_t *value) {
    if (attribute < RESERVED_NOW) return refuse("this use of cudaMemPoolGetAttribute", fail(NOT_SUPPORTED));
    *value = (attribute == RESERVED_NOW || attribute == USED_NOW ? pool_bytes : pool_peak_bytes)[pool - 1];
    return OK;
}
API int cudaMemPoolSetAttribute(uintptr_t pool, int attribute) {
    if (attribute == RESERVED_HIGH || attribute == USED_HIGH) pool_peak_bytes[pool - 1] = pool_bytes[pool - 1];
    return OK;
}
API int cudaDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *bytes) { return *bytes = 0, OK; }
IGNORE(cudaMemPoolSetAccess) IGNORE(cudaMemPoolTrimTo) IGNORE(cudaDeviceSetGraphMemAttribute)

// Expandable segments: addresses and pages are taken apart.
typedef struct { int type, handle_types, location_type, device; } PageProperties;
API int cuMemAddressReserve(void **address, size_t bytes) {
    return (*address = add_range(bytes, PAGE_BYTES, ADDRESSES_ONLY)) ? OK : OUT_OF_MEMORY;
}
ALIAS(cuMemAddressFree, cudaFreeAsync)
API int cuMemCreate(Range **pages, size_t bytes, const PageProperties *properties) {
    NEEDS(start_context(properties->device));
    if (!take_memory(properties->device, bytes)) return OUT_OF_MEMORY;
    *pages = malloc(sizeof(Range));
    **pages = (Range){.bytes = bytes, .device = properties->device};
    return OK;
}
API int cuMemRelease(Range *pages) {
    give_back_memory(pages->device, pages->bytes);
    free(pages);
    return OK;
}
API int cuMemUnmap(void *address, size_t bytes) { return madvise(address, bytes, MADV_DONTNEED) ? INVALID_VALUE : OK; }
API int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = PAGE_BYTES, OK; }
IGNORE(cuMemMap) IGNORE(cuMemSetAccess)

// Pinned memory is ordinary memory, on a list so that a pointer can be told to be pinned.
typedef struct Pinned { char *start; size_t bytes; struct Pinned *next; } Pinned;
static Pinned *pinned;

API int cudaHostRegister(void *address, size_t bytes) {
    Pinned *entry = malloc(sizeof(Pinned));
    if (!entry) return fail(OUT_OF_MEMORY);
    pthread_mutex_lock(&mutex);
    *entry = (Pinned){address, bytes, pinned}, pinned = entry;
    pthread_mutex_unlock(&mutex);
    return OK;
}

static bool find_pinned(const char *address, bool removes) {
    pthread_mutex_lock(&mutex);
    Pinned **link = &pinned;
    while (*link && (size_t)(address - (*link)->start) >= (*link)->bytes) link = &(*link)->next;
    Pinned *entry = *link;
    if (entry && removes) *link = entry->next, free(entry);
    pthread_mutex_unlock(&mutex);
    return entry != NULL;
}

API int cudaHostUnregister(void *address) { return find_pinned(address, true) ? OK : fail(INVALID_VALUE); }
API int cudaHostAlloc(void **address, size_t bytes) {
    NEEDS(start_context(current_device));
    return posix_memalign(address, 4096, bytes) ? fail(OUT_OF_MEMORY) : cudaHostRegister(*address, bytes);
}
ALIAS(cudaMallocHost, cudaHostAlloc)
API int cudaFreeHost(void *address) { return find_pinned(address, true), free(address), OK; }

typedef struct { int type, device; const void *on_device, *on_host; } PointerAttributes;
API int cudaPointerGetAttributes(PointerAttributes *attributes, const void *address) {
    enum { UNREGISTERED, ON_HOST, ON_DEVICE, NO_DEVICE_INDEX = -2 };
    Range range = find_range(address, false);
    if (range.bytes) *attributes = (PointerAttributes){ON_DEVICE, range.device, address, NULL};
    else if (find_pinned(address, false)) *attributes = (PointerAttributes){ON_HOST, current_device, address, address};
    else *attributes = (PointerAttributes){UNREGISTERED, NO_DEVICE_INDEX, NULL, address};
    return OK;
}
API int cuPointerGetAttribute(const void **value, int attribute, const void *address) {
    enum { DEVICE_POINTER = 3 };
    if (attribute != DEVICE_POINTER) return refuse("this use of cuPointerGetAttribute", NOT_SUPPORTED);
    return *value = address, is_on_device(address) ? OK : INVALID_VALUE;
}

// A large copy to the host still writes there, so that the host's memory is as resident as it would be.
void copy_if_small(void *to, const void *from, size_t bytes) {
    if (bytes <= LARGEST_COPY_BYTES || !(is_on_device(to) || is_on_device(from))) memmove(to, from, bytes);
    else if (!is_on_device(to)) memset(to, 0, bytes);
}
API int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return copy_if_small(to, from, bytes), launch(); }
API int cudaMemcpy(void *to, const void *from, size_t bytes) { return copy_if_small(to, from, bytes), synchronize(); }
API int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes) {
    return cudaMemcpyAsync(to, from, bytes);
}
API int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t rows) {
    for (size_t row = 0; row < rows && width * rows <= LARGEST_COPY_BYTES; row++)
        memmove(to + row * to_pitch, from + row * from_pitch, width);
    return launch();
}
API int cudaMemsetAsync(void *address, int value, size_t bytes) {
    if (bytes <= LARGEST_COPY_BYTES) memset(address, value, bytes);
    return launch();
}
ALIAS(cudaMemset, cudaMemsetAsync)
