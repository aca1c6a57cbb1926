/* A back end that knows only the two layouts of onnxTensorDescriptorV1. */
#include <stdint.h>

#define COMMON_FIELDS  \
  int32_t tag;         \
  const char* name;    \
  uint64_t dataType;   \
  uint64_t memoryType; \
  uint32_t dimensions; \
  const uint64_t* shape

typedef struct {
  COMMON_FIELDS;
  uint8_t is_quantized;
  float scale;
  int32_t bias;
  uint64_t buffer;
} PerTensor;

typedef struct {
  COMMON_FIELDS;
  uint32_t quantizationAxis;
  uint64_t quantizationParams;
  const float* scales;
  const int32_t* biases;
  uint8_t isOffline;
  uint64_t buffer;
} PerAxis;

_Static_assert(sizeof(PerTensor) == 72 && sizeof(PerAxis) == 96, "foxi's sizes");

static double element(uint64_t type, uint64_t buffer, uint64_t index) {
  const void* data = (const void*)(uintptr_t)buffer;
  switch (type) {
    case 2:
      return ((const uint8_t*)data)[index];
    case 3:
      return ((const int8_t*)data)[index];
    case 4:
      return ((const uint16_t*)data)[index];
    case 5:
      return ((const int16_t*)data)[index];
    case 6:
      return ((const int32_t*)data)[index];
    default:
      return ((const float*)data)[index];
  }
}

static uint64_t elements_from(const uint64_t* shape, uint32_t first, uint32_t dimensions) {
  uint64_t count = 1;
  while (first < dimensions) count *= shape[first++];
  return count;
}

int read_per_tensor(const PerTensor* d, float* values) {
  for (uint64_t i = 0; i < elements_from(d->shape, 0, d->dimensions); ++i) {
    const double stored = element(d->dataType, d->buffer, i);
    values[i] = d->is_quantized ? d->scale * (float)(stored - d->bias) : (float)stored;
  }
  return d->tag;
}

int read_per_axis(const PerAxis* d, float* values) {
  const uint64_t groups = d->quantizationParams;
  const uint64_t period = elements_from(d->shape, d->quantizationAxis, d->dimensions);
  for (uint64_t i = 0; i < elements_from(d->shape, 0, d->dimensions); ++i) {
    const double stored = element(d->dataType, d->buffer, i);
    const uint64_t group = i % period * groups / period;
    values[i] = groups ? d->scales[group] * (float)(stored - d->biases[group]) : (float)stored;
  }
  return d->tag;
}

const PerAxis* produce(void) {
  static const uint64_t shape[] = {2, 2};
  static const float scales[] = {0.5f, 2};
  static const int32_t biases[] = {1, -1};
  static int8_t codes[] = {3, 3, 5, 5};
  static PerAxis d = {0x43DFBF69, "made in C", 3, 0, 2, shape, 1, 2, scales, biases, 0, 0};
  d.buffer = (uintptr_t)codes;
  return &d;
}
