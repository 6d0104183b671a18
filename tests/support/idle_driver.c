/* A libcuda that runs nothing. It hands each launch to `on_launch`. */
#include <stdint.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return 0; }

void (*on_launch)(const unsigned *dimensions, uint64_t function, void **parameters);
static uint64_t functions;

int cuLaunchKernelEx(const unsigned *dimensions, uint64_t function, void **parameters) {
    on_launch(dimensions, function, parameters);
    return 0;
}

int cuPointerGetAttribute(uint64_t *answer, int attribute, uint64_t address) {
    *answer = address;
    return 0;
}

int cuFuncGetAttribute(int *answer, int attribute) {
    *answer = attribute == 0 ? 1024 : 0; /* the most threads in a block */
    return 0;
}

ANSWERS(cuModuleGetFunction, uint64_t, ++functions)
ANSWERS(cuCtxGetCurrent, uint64_t, 1)
ANSWERS(cuDeviceGetAttribute, int, 227 << 10) /* only the size of shared memory matters */
ANSWERS(cuDriverGetVersion, int, 13030)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuTensorMapEncodeTiled)
