/* A stand-in for libnvidia-ml.so.1. It reads its machine from the environment on every call.
 *
 * NVML_LINKS  one word per GPU, one letter per link: a digit for a GPU, s for a switch, h for a
 *             switch that a VM hides, - for a link that is down
 * NVML_FAIL   names of the functions that fail
 * NVML_MIG    set: every GPU is in MIG mode, and "MIG-<n>" is a slice of GPU n
 * NVML_CLIQUE the clique in a multi-node domain
 * NVML_ONLY   the one GPU that this container sees
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, UNKNOWN = 999, SLICE = 100 };
typedef intptr_t Handle; /* 1 + the GPU, plus SLICE for a MIG device */
typedef struct { char legacy[16]; unsigned ids[5]; char bus_id[32]; } Pci;
typedef struct { unsigned version; uint8_t cluster[16]; unsigned status, clique, state; } Fabric;

#define GUARD if (getenv("NVML_FAIL") && strstr(getenv("NVML_FAIL"), __func__)) return UNKNOWN
#define ANSWER(value) GUARD; *out = (value); return OK

static int gpus(void) {
  int count = 1;
  for (const char *c = getenv("NVML_LINKS"); *c; c++) count += *c == ' ';
  return count;
}
static int only(void) { return getenv("NVML_ONLY") ? atoi(getenv("NVML_ONLY")) : -1; }
static const char *links(Handle gpu) {
  const char *word = getenv("NVML_LINKS");
  while (--gpu) word = strchr(word, ' ') + 1;
  return word;
}
static char far_end(Handle gpu, unsigned link) {
  return link < strcspn(links(gpu), " ") ? links(gpu)[link] : 0;
}
static int pci(Pci *out, int bus, int device) {
  snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:%02X.0", bus, device);
  return OK;
}

int nvmlInitWithFlags(unsigned flags) { GUARD; return OK; }
int nvmlShutdown(void) { GUARD; return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { ANSWER(only() < 0 ? gpus() : 1); }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Handle *out) { ANSWER(1 + (only() < 0 ? i : only())); }
int nvmlDeviceGetIndex(Handle gpu, unsigned *out) { ANSWER(only() < 0 ? gpu - 1 : 0); }
int nvmlDeviceIsMigDeviceHandle(Handle gpu, unsigned *out) { ANSWER(gpu > SLICE); }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle gpu, Handle *out) { ANSWER(gpu - SLICE); }
int nvmlDeviceGetMigMode(Handle gpu, unsigned *out, unsigned *next) { ANSWER(!!getenv("NVML_MIG")); }
int nvmlDeviceGetPciInfo_v3(Handle gpu, Pci *out) { GUARD; return pci(out, 0xa0 + gpu - 1, 0); }
int nvmlDeviceGetMemoryAffinity(Handle gpu, unsigned size, uint64_t *out, unsigned scope) {
  ANSWER(1 << (gpu - 1) / 4);
}
int nvmlDeviceGetTopologyCommonAncestor(Handle a, Handle b, unsigned *out) {
  ANSWER((a - 1) / 2 == (b - 1) / 2 ? 10 : (a - 1) / 4 == (b - 1) / 4 ? 30 : 50);
}
int nvmlDeviceGetUUID(Handle gpu, char *out, unsigned size) {
  GUARD;
  snprintf(out, size, "GPU-%d-abcd", (int)gpu - 1);
  return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *out) {
  int slice = !strncmp(uuid, "MIG-", 4);
  if (strncmp(uuid, "GPU-", 4) && !slice) return NOT_FOUND;
  if (!strncmp(uuid, "GPU-a", 5)) { ANSWER(1 + uuid[5] - '0'); } /* the CUDA stand-in's */
  if (!slice && !strstr(uuid, "-abcd")) return NOT_FOUND;
  ANSWER(1 + atoi(uuid + 4) + slice * SLICE);
}
int nvmlDeviceGetNvLinkState(Handle gpu, unsigned link, unsigned *out) {
  if (!far_end(gpu, link)) return INVALID;
  ANSWER(far_end(gpu, link) != '-');
}
int nvmlDeviceGetNvLinkRemoteDeviceType(Handle gpu, unsigned link, unsigned *out) {
  ANSWER(far_end(gpu, link) == 's' ? 2 : far_end(gpu, link) == 'h' ? 0xff : 0);
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle gpu, unsigned link, Pci *out) {
  GUARD;
  char end = far_end(gpu, link);
  return end == 'h' ? pci(out, 0xff, 0xff) : pci(out, end == 's' ? link : 0xa0 + end - '0', 0);
}
int nvmlDeviceGetP2PStatus(Handle a, Handle b, unsigned capability, unsigned *out) {
  ANSWER(*links(a) != 's' && !memchr(links(a), '0' + b - 1, strcspn(links(a), " ")));
}
int nvmlDeviceGetGpuFabricInfoV(Handle gpu, Fabric *out) {
  GUARD;
  if (*links(gpu) != 's') return NOT_SUPPORTED;
  out->state = 3;
  if (getenv("NVML_CLIQUE")) out->cluster[0] = 7, out->clique = atoi(getenv("NVML_CLIQUE"));
  return OK;
}
