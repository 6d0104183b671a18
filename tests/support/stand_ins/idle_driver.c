/* A libcuda for a Hopper card that runs nothing. It refuses the handles and launches that the real one
   refuses, and hands the others to `on_launch`. */
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_HANDLE = 400 };
enum { MAX_THREADS_PER_BLOCK = 0, MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 }; /* attributes of a function */
enum { MOST_THREADS = 1024, DEFAULT_SHARED = 48 << 10, MOST_SHARED = 227 << 10, MOST_MODULES = 1 << 16 };
#define FUNCTION_BASE (1ull << 32) /* so that a module is not a valid function */

#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return 0; }

typedef struct { unsigned grid[3], block[3], shared_bytes; } LaunchConfig;

void (*on_launch)(const LaunchConfig *config, uint64_t function, void **parameters);
static struct { int is_loaded; unsigned shared_limit; } modules[MOST_MODULES]; /* each has one function */
static uint64_t module_count;

static int is_loaded(uint64_t module) { return module && module <= module_count && modules[module].is_loaded; }

int cuModuleLoadData(uint64_t *module, const char *image) {
    if (strncmp(image, "\177ELF", 4)) return INVALID_IMAGE;
    if (module_count + 1 == MOST_MODULES) return OUT_OF_MEMORY;
    *module = ++module_count;
    modules[*module].is_loaded = 1;
    modules[*module].shared_limit = DEFAULT_SHARED;
    return 0;
}

int cuModuleUnload(uint64_t module) {
    if (!is_loaded(module)) return INVALID_HANDLE;
    modules[module].is_loaded = 0;
    return 0;
}

int cuModuleGetFunction(uint64_t *function, uint64_t module) {
    *function = FUNCTION_BASE + module;
    return is_loaded(module) ? 0 : INVALID_HANDLE;
}

int cuFuncGetAttribute(int *answer, int attribute, uint64_t function) {
    *answer = attribute == MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return is_loaded(function - FUNCTION_BASE) ? 0 : INVALID_HANDLE;
}

int cuFuncSetAttribute(uint64_t function, int attribute, int value) {
    if (!is_loaded(function - FUNCTION_BASE)) return INVALID_HANDLE;
    /* Triton 3.8 first asks for a mode that Hopper lacks, and raises the limit only when that is refused. */
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > MOST_SHARED) return INVALID_VALUE;
    modules[function - FUNCTION_BASE].shared_limit = value;
    return 0;
}

int cuLaunchKernelEx(const LaunchConfig *config, uint64_t function, void **parameters) {
    const unsigned *grid = config->grid, *block = config->block;
    uint64_t threads = (uint64_t)block[0] * block[1] * block[2];
    if (!is_loaded(function - FUNCTION_BASE)) return INVALID_HANDLE;
    if (!grid[0] || !grid[1] || !grid[2] || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535)
        return INVALID_VALUE;
    if (!threads || threads > MOST_THREADS) return INVALID_VALUE;
    if (config->shared_bytes > modules[function - FUNCTION_BASE].shared_limit) return INVALID_VALUE;
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == INVALID_HANDLE  ? "invalid resource handle"
            : error == INVALID_IMAGE ? "device kernel image is invalid"
            : error == OUT_OF_MEMORY ? "out of memory"
                                     : "invalid argument";
    return 0;
}

int cuPointerGetAttribute(uint64_t *answer, int attribute, uint64_t address) {
    *answer = address;
    return 0;
}

ANSWERS(cuCtxGetCurrent, uint64_t, 1)
ANSWERS(cuDeviceGetAttribute, int, MOST_SHARED) /* only the size of shared memory matters */
ANSWERS(cuDriverGetVersion, int, 13030)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuTensorMapEncodeTiled)
