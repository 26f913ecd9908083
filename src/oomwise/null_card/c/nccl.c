// NCCL with no wire: each rank gets the answer that it would if every peer had sent the same as it did.
#include "card.h"

typedef struct { int size, rank; } Communicator;
typedef struct { char bytes[128]; } UniqueId;

static size_t bytes_of(size_t items, int type) {
    static const int widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t; those after these are fp8
    return items * (type < 10 ? widths[type] : 1);
}

static int create(Communicator **communicator, int size, int rank) {
    *communicator = malloc(sizeof(Communicator));
    **communicator = (Communicator){size, rank};
    return OK;
}

API int ncclGetUniqueId(UniqueId *id) { return memset(id, 1, sizeof *id), OK; }
API int ncclCommInitRank(Communicator **communicator, int size, UniqueId id, int rank) {
    return create(communicator, size, rank);
}
ALIAS(ncclCommInitRankConfig, ncclCommInitRank)
API int ncclCommInitRankScalable(Communicator **communicator, int size, int rank) {
    return create(communicator, size, rank);
}
API int ncclCommInitAll(Communicator **communicators, int size) {
    for (int rank = 0; rank < size; rank++) create(&communicators[rank], size, rank);
    return OK;
}
// The new group's size is not passed. With a size of one, a gather fills only its first part, and never overruns.
API int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **communicator) {
    return colour < 0 ? (*communicator = NULL, OK) : create(communicator, 1, key);
}
API int ncclCommCount(Communicator *communicator, int *size) { return *size = communicator->size, OK; }
API int ncclCommUserRank(Communicator *communicator, int *rank) { return *rank = communicator->rank, OK; }
API int ncclCommGetAsyncError(Communicator *communicator, int *status) { return *status = OK, OK; }
API const char *ncclGetLastError(void) { return last_refusal(); }
IGNORE(ncclCommDestroy) IGNORE(ncclCommAbort) IGNORE(ncclCommFinalize) IGNORE(ncclCommRegister)
IGNORE(ncclCommDeregister) IGNORE(ncclGroupStart) IGNORE(ncclGroupEnd) IGNORE(ncclRedOpCreatePreMulSum)
IGNORE(ncclRedOpDestroy)

API int ncclAllGather(const char *from, char *to, size_t items, int type, Communicator *communicator) {
    size_t bytes = bytes_of(items, type);
    for (int rank = 0; rank < communicator->size; rank++) copy_if_small(to + rank * bytes, from, bytes);
    return launch();
}
API int ncclAllReduce(const void *from, void *to, size_t items, int type) {
    return copy_if_small(to, from, bytes_of(items, type)), launch();
}
ALIAS(ncclReduceScatter, ncclAllReduce)
LAUNCH(ncclBroadcast) LAUNCH(ncclBcast) LAUNCH(ncclReduce) LAUNCH(ncclSend) LAUNCH(ncclRecv) LAUNCH(ncclAlltoAll)
LAUNCH(ncclGather)
