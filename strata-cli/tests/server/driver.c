/* As much of NVIDIA's driver as lists a card, which then cannot be opened. VERSION is that of its CUDA. */

#include <stddef.h>
#include <string.h>

int cuDriverGetVersion(int *version) { return *version = VERSION, 0; }
int cuGetErrorString(int status, const char **text) { return *text = "the card is made up", status != 12345; }
int cuInit(unsigned flags) { return flags; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int index) { return *device = 7, index; }
int cuDeviceGetName(char *name, int room, int device) { return strncpy(name, "GeForce Made Up", room), device != 7; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)12 << 30, device != 7; }
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = which == 75 ? 8 : 0, device != 7; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = NULL, device == 7 ? 12345 : 1; }

/* The test defines the functions that are only looked up. */
OTHERS
