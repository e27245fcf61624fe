/* The CANN runtime on host memory: one device, and everything synchronous. build.py appends the rest. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_PARAMETER = 100000, INVALID_FILE = 100003, OUT_OF_MEMORY = 207001 };
enum { DRIVER_PACKAGE = 7 };

typedef union { void *pointer; int64_t integer; double real; } slot;

static char soc[64], version[32], message[4096];
static int (*handler)(const char *entry_point, slot *arguments);

void double_setup(const char *soc_name, const char *cann_version, void *callback) {
  snprintf(soc, sizeof soc, "%s", soc_name);
  snprintf(version, sizeof version, "%s", cann_version);
  handler = callback;
}

void double_error(const char *text) { snprintf(message, sizeof message, "%s", text); }

/* Queries */

const char *aclGetRecentErrMsg(void) { return message; }
const char *aclrtGetSocName(void) { return soc; }
int aclsysGetVersionStr(char *package, char *out) { strcpy(out, version); return 0; }
int aclrtGetDeviceCount(uint32_t *count) { *count = 1; return 0; }
int aclrtGetDevice(int *device) { *device = 0; return 0; }
int aclrtGetCurrentContext(void **context) { *context = soc; return 0; }
int aclrtGetMemInfo(int kind, size_t *unused, size_t *total) { *unused = *total = 8ull << 30; return 0; }
int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t *value) { *value = 32; return 0; }
int aclGetDeviceCapability(uint32_t device, int attribute, int64_t *value) { *value = 32; return 0; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return 0; }

/* The answer is a record that begins with the text. There is no driver, whose numbers are its own. */
int aclsysGetCANNVersion(int package, char *out) {
  return package == DRIVER_PACKAGE ? INVALID_FILE : aclsysGetVersionStr(NULL, out);
}

/* Streams and events */

#define CREATE(name) int name(void **handle) { *handle = malloc(1); return 0; }
CREATE(aclrtCreateStream)
CREATE(aclrtCreateStreamWithConfig)
CREATE(aclrtCreateEventWithFlag)
CREATE(aclrtCreateEventExWithFlag)
int aclrtQueryEventStatus(void *event, int *done) { *done = 1; return 0; }

/* Memory */

static int allocate(void **out, size_t size) {
  if (posix_memalign(out, 512, size ? size : 1)) return OUT_OF_MEMORY;
  memset(*out, 0xFF, size);
  return 0;
}

static int copy(void *to, size_t capacity, const void *from, size_t size) {
  if (size > capacity) return INVALID_PARAMETER;
  memmove(to, from, size);
  return 0;
}

int aclrtMalloc(void **out, size_t size) { return allocate(out, size); }
int aclrtMallocAlign32(void **out, size_t size) { return allocate(out, size); }
int aclrtMallocHost(void **out, size_t size) { return allocate(out, size); }
int aclrtFree(void *memory) { free(memory); return 0; }
int aclrtFreeHost(void *memory) { free(memory); return 0; }
int aclrtMemcpy(void *to, size_t cap, const void *from, size_t size) { return copy(to, cap, from, size); }
int aclrtMemcpyAsync(void *to, size_t cap, const void *from, size_t size) { return copy(to, cap, from, size); }

/* Descriptors are records of 64-bit words, read by bridge.py. The first word is a tag and the second a
   length, so that an argument in the wrong position is noticed. */

void *aclCreateTensor(int64_t *shape, uint64_t rank, int dtype, int64_t *strides, int64_t offset, int format,
                      int64_t *storage, uint64_t storage_rank, void *data) {
  int64_t head[] = {'T', rank, storage_rank, dtype, offset, format, (int64_t)data};
  int64_t *record = malloc(sizeof head + 8 * (2 * rank + storage_rank));
  memcpy(record, head, sizeof head);
  memcpy(record + 7, shape, 8 * rank);
  memcpy(record + 7 + rank, strides, 8 * rank);
  memcpy(record + 7 + 2 * rank, storage, 8 * storage_rank);
  return record;
}

static void *sequence(int tag, void *items, uint64_t length) {
  int64_t *record = malloc(8 * (2 + length));
  record[0] = tag;
  record[1] = length;
  memcpy(record + 2, items, 8 * length);
  return record;
}

void *aclCreateTensorList(void *items, uint64_t length) { return sequence('L', items, length); }
void *aclCreateIntArray(void *items, uint64_t length) { return sequence('A', items, length); }
int aclDestroyTensor(void *record) { free(record); return 0; }
int aclDestroyIntArray(void *record) { free(record); return 0; }

int aclDestroyTensorList(int64_t *record) {
  for (int64_t i = 0; record && i < record[1]; i++) free((void *)record[2 + i]);
  free(record);
  return 0;
}

/* The one entry point that returns values. The caller releases the shape with delete[]. */

void *_Znam(size_t size); /* operator new[] */

int aclnnNpuFormatCastCalculateSizeAndFormat(void *source, int format, int partner_dtype, int64_t **shape,
                                             uint64_t *rank, int *actual_format) {
  int64_t answer[12] = {0}; /* format, rank, shape */
  slot arguments[] = {{.pointer = source}, {.integer = format}, {.integer = partner_dtype}, {.pointer = answer}};
  int status = handler("NpuFormatCastCalculateSizeAndFormat", arguments);
  if (status) return status;
  *actual_format = answer[0];
  *rank = answer[1];
  *shape = memcpy(_Znam(8 * *rank), answer + 2, 8 * *rank);
  return 0;
}
