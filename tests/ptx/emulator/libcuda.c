// As much of libcuda as Triton's launcher calls. What matters goes back to Python, in driver.py.
#include <stdint.h>

static void* (*load)(const char* ptx);
static int (*launch)(const void* configuration, void* function, void** parameters);
static int (*attribute)(int which, int device);

void call_back(void* on_load, void* on_launch, void* on_attribute) {
  load = on_load, launch = on_launch, attribute = on_attribute;
}

int cuModuleLoadData(void** module, const char* image) { return !(*module = load(image)); }
int cuModuleGetFunction(void** function, void* module, const char* name) { return *function = module, 0; }
int cuLaunchKernelEx(const void* configuration, void* function, void** parameters, void** extra) {
  return launch(configuration, function, parameters);
}

int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = attribute(which, device), 0; }
int cuCtxGetCurrent(void** context) { return *context = &load, 0; }
int cuPointerGetAttribute(uint64_t* device_pointer, int which, uint64_t pointer) { return *device_pointer = pointer, 0; }
int cuGetErrorString(int error, const char** text) { return *text = "the emulator refused", 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }

// Attribute 0 is the most threads in a program. Registers and spills are for ptxas to tell.
int cuFuncGetAttribute(int* value, int which, void* function) { return *value = which == 0 ? 1024 : 0, 0; }

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
