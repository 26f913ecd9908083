// The card's description, the life of the driver in this process, and the account of what each process holds.
#include "card.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// Processes that share a card map one file of these. Each locks the byte of its slot, so a dead one holds nothing.
typedef struct { int pid; size_t bytes[MOST_DEVICES]; bool has_context[MOST_DEVICES]; } Slot;
#define WHOLE_ACCOUNT MOST_PROCESSES  // the byte that is locked while memory is taken

API const int oomwise_null_card = 1;  // by which a process can tell that it has been loaded

static Card description;
static Slot *slots, *own;
static int account_file, visible_count, visible[MOST_DEVICES];
static bool is_started, was_forked;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int last_error;
static char refusal[256];
_Thread_local int current_device;

static size_t setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

// As on a card, the child of a process that has started the driver cannot use it.
static void after_fork(void) {
    was_forked = is_started;
    own = NULL;
}

static void set_up(void) {
    description = (Card){
        setting("OOMWISE_NULL_MEMORY_BYTES"), setting("OOMWISE_NULL_CONTEXT_BYTES"),
        setting("OOMWISE_NULL_HIDDEN_BYTES"), setting("OOMWISE_NULL_WORKSPACE_BYTES"),
        setting("OOMWISE_NULL_LAG_LAUNCHES"), setting("OOMWISE_NULL_ARCHITECTURE"),
        setting("OOMWISE_NULL_PROCESSORS"), setting("OOMWISE_NULL_DEVICES"), setting("OOMWISE_NULL_OVERCOMMITS"),
    };
    const char *path = getenv("OOMWISE_NULL_ACCOUNT");
    size_t bytes = MOST_PROCESSES * sizeof(Slot);
    // An old C library, as conda's compilers have, lacks `memfd_create`. Its flag 1 closes the file on exec.
    account_file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : syscall(SYS_memfd_create, "null card", 1);
    bool is_open = account_file >= 0 && ftruncate(account_file, bytes) == 0;
    slots = is_open ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, account_file, 0) : MAP_FAILED;
    if (slots == MAP_FAILED || description.devices > MOST_DEVICES) description.devices = 0;
    pthread_atfork(NULL, NULL, after_fork);
}

const Card *card(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    return &description;
}

static bool lock_byte(int byte, int command, short type) {
    return fcntl(account_file, command, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1}) == 0;
}

static bool is_alive(int slot) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = slot, .l_len = 1};
    return &slots[slot] == own || (fcntl(account_file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

// Reads CUDA_VISIBLE_DEVICES, which ends at its first invalid entry.
static void find_visible_devices(void) {
    char *list = getenv("CUDA_VISIBLE_DEVICES"), *end = NULL;
    for (visible_count = 0; visible_count < (int)description.devices; visible_count++) {
        size_t physical = list ? strtoul(list, &end, 10) : (size_t)visible_count;
        if ((list && end == list) || physical >= description.devices) break;
        visible[visible_count] = physical;
        list = list ? end + (*end == ',') : NULL;
    }
}

int start_driver(void) {
    if (own) return OK;
    if (was_forked) return fail(NOT_INITIALIZED);
    card();
    pthread_mutex_lock(&mutex);
    find_visible_devices();
    for (int slot = 0; slot < MOST_PROCESSES && visible_count && !own; slot++) {
        if (lock_byte(slot, F_SETLK, F_WRLCK)) {
            slots[slot] = (Slot){.pid = getpid()};
            own = &slots[slot];
        }
    }
    is_started = true;
    pthread_mutex_unlock(&mutex);
    return own ? OK : fail(NO_DEVICE);
}

bool driver_is_started(void) { return own != NULL; }
bool has_context(int device) { return own && own->has_context[visible[device]]; }
int visible_devices(void) { return visible_count; }
int physical_of(int device) { return visible[device]; }

int start_context(int device) {
    NEEDS(start_driver());
    if (device < 0 || device >= visible_count) return fail(INVALID_DEVICE);
    if (has_context(device) || __atomic_exchange_n(&own->has_context[visible[device]], true, __ATOMIC_SEQ_CST))
        return OK;
    if (take_memory(device, description.context_bytes)) return OK;
    own->has_context[visible[device]] = false;
    return fail(OUT_OF_MEMORY);
}

void describe(int physical, char name[static 64], unsigned char uuid[static 16]) {
    strcpy(name, "oomwise null card");
    memset(uuid, 0x11, 16);
    uuid[0] = physical;
}

int list_users(int physical, Usage users[static MOST_PROCESSES]) {
    int count = 0;
    for (int slot = 0; slot < MOST_PROCESSES; slot++)
        if (slots[slot].has_context[physical] && is_alive(slot))
            users[count++] = (Usage){slots[slot].pid, slots[slot].bytes[physical]};
    return count;
}

size_t used_bytes(int physical) {
    Usage users[MOST_PROCESSES];
    size_t bytes = description.hidden_bytes;
    for (int count = list_users(physical, users); count--;) bytes += users[count].bytes;
    return bytes < description.memory_bytes ? bytes : description.memory_bytes;
}

bool take_memory(int device, size_t bytes) {
    pthread_mutex_lock(&mutex);
    lock_byte(WHOLE_ACCOUNT, F_SETLKW, F_WRLCK);
    bool fits = description.overcommits || bytes <= description.memory_bytes - used_bytes(visible[device]);
    if (fits) __atomic_add_fetch(&own->bytes[visible[device]], bytes, __ATOMIC_SEQ_CST);
    lock_byte(WHOLE_ACCOUNT, F_SETLK, F_UNLCK);
    pthread_mutex_unlock(&mutex);
    return fits;
}

void give_back_memory(int device, size_t bytes) {
    if (own) __atomic_sub_fetch(&own->bytes[visible[device]], bytes, __ATOMIC_SEQ_CST);
}

void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

int fail(int status) { return last_error = status; }
API int cudaPeekAtLastError(void) { return last_error; }
API int cudaGetLastError(void) {
    int status = last_error;
    last_error = OK;
    return status;
}

// The name also goes to standard error, since not every library's error can carry it.
int refuse(const char *name, int status) {
    if (!strstr(refusal, name)) {
        snprintf(refusal, sizeof refusal, "the null card cannot stand in for %s", name);
        fprintf(stderr, "oomwise: %s\n", refusal);
    }
    return status;
}

const char *last_refusal(void) { return refusal; }

API const char *cudaGetErrorString(int status) {
    switch (status) {
    case OK: return "no error";
    case OUT_OF_MEMORY: return "out of memory";
    case NOT_INITIALIZED: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NOT_READY: return "device not ready";
    case NOT_SUPPORTED: return refusal;
    default: return "invalid argument";
    }
}

API int cuGetErrorString(int status, const char **text) {
    *text = cudaGetErrorString(status);
    return OK;
}
ALIAS(cuGetErrorName, cuGetErrorString)
