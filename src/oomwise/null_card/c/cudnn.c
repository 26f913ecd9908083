// cuDNN. Its workspaces depend on the card and its version, so they are empty unless the card's description sets one.
#include "card.h"

#define MOST_DIMENSIONS 8
enum { CUDNN_NOT_SUPPORTED = 3000 };

// One struct serves for every kind of descriptor.
typedef struct {
    int type, rank, sizes[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];  // a tensor, or a batch of sequences
    int gates, directions, biases, inputs, hidden, outputs, layers;    // an RNN
    size_t workspace_bytes;                                            // an engine's configuration, or a plan
    int64_t id, values, is_virtual;                                    // a tensor in a graph
} Descriptor;

static int create(Descriptor **descriptor) {
    return (*descriptor = calloc(1, sizeof(Descriptor))) ? OK : CUDNN_NOT_SUPPORTED;
}
#define DESCRIPTOR(kind) \
    API int cudnnCreate##kind##Descriptor(Descriptor **descriptor) { return create(descriptor); } \
    API int cudnnDestroy##kind##Descriptor(Descriptor *descriptor) { return free(descriptor), OK; }
DESCRIPTOR(Tensor) DESCRIPTOR(Filter) DESCRIPTOR(Convolution) DESCRIPTOR(Activation) DESCRIPTOR(Dropout) DESCRIPTOR(RNN)
DESCRIPTOR(RNNData) DESCRIPTOR(SpatialTransformer)

HANDLE(cudnnCreate) IGNORE(cudnnDestroy) IGNORE(cudnnSetStream)
API int cudnnGetStream(void *handle, void **stream) { return *stream = NULL, OK; }
API void cudnnGetLastErrorString(char *text, size_t length) { snprintf(text, length, "%s", last_refusal()); }

API int cudnnSetTensorNdDescriptor(Descriptor *tensor, int type, int rank, const int *sizes, const int *strides) {
    *tensor = (Descriptor){.type = type, .rank = rank < MOST_DIMENSIONS ? rank : MOST_DIMENSIONS};
    memcpy(tensor->sizes, sizes, tensor->rank * sizeof(int));
    memcpy(tensor->strides, strides, tensor->rank * sizeof(int));
    return OK;
}
API int cudnnGetTensorNdDescriptor(Descriptor *tensor, int room, int *type, int *rank, int *sizes, int *strides) {
    *type = tensor->type, *rank = tensor->rank;
    for (int axis = 0; axis < room && axis < tensor->rank; axis++)
        sizes[axis] = tensor->sizes[axis], strides[axis] = tensor->strides[axis];
    return OK;
}
IGNORE(cudnnSetFilterNdDescriptor) IGNORE(cudnnSetActivationDescriptor)

// Convolutions and attention, through the graph interface. The heuristics offer an engine with the card's workspace,
// and then one with none, so that a refused workspace is survived as it is on a card.
enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, CONFIG_SHARED_BYTES = 304,
       TENSOR_SIZES = 902, TENSOR_ID = 906, TENSOR_IS_VIRTUAL = 907, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402, ENGINE_COUNT = 802, ENGINE_INDEX = 1301, ENGINES = 2 };
// Attention's backward pass sums the query's gradient in float32, in a workspace that it cannot do without.
enum { QUERY_GRADIENT_ID = 10 };  // in PyTorch's graph
static _Thread_local size_t sum_bytes;
API int cudnnBackendFinalize(Descriptor *descriptor) {
    if (descriptor->values && !descriptor->is_virtual && descriptor->id == QUERY_GRADIENT_ID)
        sum_bytes = descriptor->values * sizeof(float);
    return OK;
}
API int cudnnBackendExecute(void) { return sum_bytes = 0, launch(); }
API int cudnnBackendCreateDescriptor(int kind, Descriptor **descriptor) { return create(descriptor); }
API int cudnnBackendDestroyDescriptor(Descriptor *descriptor) { return free(descriptor), OK; }
API int cudnnBackendSetAttribute(Descriptor *descriptor, int attribute, int type, int64_t count, Descriptor **values) {
    if (attribute == PLAN_CONFIG) descriptor->workspace_bytes = values[0]->workspace_bytes + sum_bytes;
    if (attribute == TENSOR_ID) descriptor->id = *(int64_t *)values;
    if (attribute == TENSOR_IS_VIRTUAL) descriptor->is_virtual = *(bool *)values;
    if (attribute == TENSOR_SIZES)
        for (descriptor->values = 1; count--;) descriptor->values *= ((int64_t *)values)[count];
    return OK;
}
API int cudnnBackendGetAttribute(Descriptor *descriptor, int attribute, int type, int64_t room, int64_t *count,
                                 void *values) {
    int64_t found = 1, unwanted, *number = values ? values : &unwanted;
    switch (attribute) {
    case HEURISTIC_RESULTS:
        found = room == 1 ? 1 : ENGINES;
        if (values && room >= ENGINES) (*(Descriptor **)values)->workspace_bytes = card()->workspace_bytes;
        break;
    case PLAN_WORKSPACE: case CONFIG_WORKSPACE: *number = descriptor->workspace_bytes; break;
    case CONFIG_SHARED_BYTES: memset(number, 0, sizeof(int32_t)); break;
    case ENGINE_COUNT: *number = ENGINES; break;
    case ENGINE_INDEX: *number = 0; break;
    case CONFIG_ENGINE: break;
    default: found = 0;  // a list, such as an engine's notes or knobs
    }
    if (count) *count = found;
    return OK;
}
// Batch norm and grid sampling. Each of these queries ends with the place for its answer.
#define NO_BYTES(name, ...) \
    API int name(__VA_ARGS__, size_t *bytes) { return *bytes = 0, OK; }
NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void *handle, int mode, int operations, void *x,
         void *z, void *y, void *scale, void *activation)
NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void *handle, int mode, int operations, void *x, void *y,
         void *dy, void *dz, void *dx, void *scale, void *activation)
NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void *handle, int mode, int operations,
         void *activation, void *x)
LAUNCH(cudnnBatchNormalizationForwardTrainingEx)
LAUNCH(cudnnBatchNormalizationForwardInference) LAUNCH(cudnnBatchNormalizationBackwardEx)
IGNORE(cudnnSetSpatialTransformerNdDescriptor) LAUNCH(cudnnSpatialTfGridGeneratorForward)
LAUNCH(cudnnSpatialTfGridGeneratorBackward) LAUNCH(cudnnSpatialTfSamplerForward) LAUNCH(cudnnSpatialTfSamplerBackward)

// RNNs. torch makes its weights views of one buffer, so their places must be cuDNN's: all matrices, then all biases.
API int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { return *bytes = 512, OK; }
IGNORE(cudnnSetDropoutDescriptor) IGNORE(cudnnRestoreDropoutDescriptor) LAUNCH(cudnnRNNForward)
LAUNCH(cudnnRNNBackwardData_v8) LAUNCH(cudnnRNNBackwardWeights_v8)

API int cudnnSetRNNDescriptor_v8(Descriptor *rnn, int algorithm, int cell, int bias_mode, int is_bidirectional,
                                 int input_mode, int type, int precision, int math, int inputs, int hidden,
                                 int outputs, int layers) {
    enum { LSTM = 2, GRU = 3 };
    *rnn = (Descriptor){.type = type,
                        .gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1,
                        .directions = 1 + is_bidirectional,
                        .biases = bias_mode != 0,
                        .inputs = inputs,
                        .hidden = hidden,
                        .outputs = outputs ? outputs : hidden,
                        .layers = layers};
    return OK;
}
API int cudnnSetRNNDataDescriptor(Descriptor *batch, int type, int layout, int longest, int rows, int width,
                                  const int *lengths) {
    for (*batch = (Descriptor){.type = type}; rows--;) batch->sizes[0] += lengths[rows];
    return OK;
}

static size_t value_bytes(const Descriptor *rnn) { return rnn->type == 0 ? 4 : rnn->type == 1 ? 8 : 2; }

// A layer has a matrix for each gate's input, one for each gate's state, and perhaps one for the projection.
static void shape_of(const Descriptor *rnn, int layer, int matrix, int *rows, int *columns) {
    bool is_projection = matrix == 2 * rnn->gates;
    int inputs = layer < rnn->directions ? rnn->inputs : rnn->directions * rnn->outputs;
    *rows = !is_projection ? rnn->hidden : rnn->outputs < rnn->hidden ? rnn->outputs : 0;
    *columns = is_projection ? rnn->hidden : matrix < rnn->gates ? inputs : rnn->outputs;
}
static size_t matrix_offset(const Descriptor *rnn, int layer, int matrix) {
    size_t values = 0;
    for (int matrices = 2 * rnn->gates + 1, index = 0, rows, columns; index < layer * matrices + matrix; index++) {
        shape_of(rnn, index / matrices, index % matrices, &rows, &columns);
        values += (size_t)rows * columns;
    }
    return values * value_bytes(rnn);
}
static size_t bias_offset(const Descriptor *rnn, int layer, int bias) {
    size_t values = (size_t)rnn->biases * (layer * 2 * rnn->gates + bias) * rnn->hidden;
    return matrix_offset(rnn, rnn->layers * rnn->directions, 0) + values * value_bytes(rnn);
}
API int cudnnGetRNNWeightSpaceSize(void *handle, Descriptor *rnn, size_t *bytes) {
    return *bytes = bias_offset(rnn, rnn->layers * rnn->directions, 0), OK;
}
API int cudnnGetRNNWeightParams(void *handle, Descriptor *rnn, int layer, size_t bytes, char *weights, int index,
                                Descriptor *matrix, void **matrix_address, Descriptor *bias, void **bias_address) {
    int rows, columns;
    shape_of(rnn, layer, index, &rows, &columns);
    if (matrix)
        cudnnSetTensorNdDescriptor(matrix, rnn->type, 3, (int[]){1, rows, columns},
                                   (int[]){rows * columns, columns, 1});
    if (bias) cudnnSetTensorNdDescriptor(bias, rnn->type, 3, (int[]){1, rows, 1}, (int[]){rows, 1, 1});
    if (matrix_address) *matrix_address = weights + matrix_offset(rnn, layer, index);
    if (bias_address) *bias_address = rnn->biases ? weights + bias_offset(rnn, layer, index) : NULL;
    return OK;
}
// Training must keep each gate and the output of every token in every layer. cuDNN keeps at least that much.
API int cudnnGetRNNTempSpaceSizes(void *handle, Descriptor *rnn, int is_training, Descriptor *batch,
                                  size_t *workspace_bytes, size_t *kept_bytes) {
    size_t values = (size_t)batch->sizes[0] * rnn->layers * rnn->directions * (rnn->gates + 1) * rnn->hidden;
    if (workspace_bytes) *workspace_bytes = 0;
    if (kept_bytes) *kept_bytes = is_training ? values * value_bytes(rnn) : 0;
    return OK;
}
