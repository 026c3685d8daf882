/* A stand-in for libnvidia-ml.so.1: healthy H100s, until the file $NVML_STANDIN says otherwise.
 * Its lines are "GPU NAME VALUE", where GPU is an index or -1 for the driver. VALUE is a number,
 * "!CODE" for an NVML error, or "hang". The name "all" stands for every call on that GPU. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, DRIVER = -1 };
#define ABSENT (-1)
typedef void *Device;
#define INDEX(device) ((int)(intptr_t)(device) - 1)

static int lookup(int gpu, const char *name, long long usual, long long *value) {
    const char *path = getenv("NVML_STANDIN");
    FILE *file = path ? fopen(path, "r") : NULL;
    char key[64], text[64];
    int index, status = usual == ABSENT ? NOT_SUPPORTED : 0;
    *value = usual;
    while (file && fscanf(file, "%d %63s %63s", &index, key, text) == 3) {
        int everything = !strcmp(key, "all") && strcmp(name, "handle") && strcmp(name, "bus");
        if (index != gpu || (strcmp(key, name) && !everything)) continue;
        while (!strcmp(text, "hang")) pause();
        status = text[0] == '!' ? atoi(text + 1) : 0;
        *value = atoll(text);
    }
    if (file) fclose(file);
    return status;
}

static int number(Device device, const char *name, long long usual, unsigned *out) {
    long long value;
    int status = lookup(INDEX(device), name, usual, &value);
    *out = value;
    return status;
}

static int text(int gpu, const char *name, const char *format, long long usual, char *out, unsigned size) {
    long long value;
    int status = lookup(gpu, name, usual, &value);
    snprintf(out, size, format, value);
    return status;
}

#define NUMBER(function, name, usual) \
    int function(Device device, unsigned *out) { return number(device, name, usual, out); }
#define TEXT(function, name, format, usual) \
    int function(Device device, char *out, unsigned size) { \
        return text(INDEX(device), name, format, usual, out, size); \
    }

int nvmlInitWithFlags(unsigned flags) { long long unused; return lookup(DRIVER, "start", 0, &unused); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(NULL, "count", 4, out); }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(DRIVER, "driver", "%lld.1", 580, out, size); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    long long unused;
    *out = (Device)(intptr_t)(index + 1);
    return lookup(index, "handle", 0, &unused);
}

int nvmlDeviceGetPciInfo_v3(Device device, char *info) {  /* busId follows 16 bytes and five numbers */
    return text(INDEX(device), "bus", "00000000:%02llX:00.0", 0x1a + INDEX(device), info + 36, 32);
}

TEXT(nvmlDeviceGetName, "name", "NVIDIA H%lld 80GB HBM3", 100)
TEXT(nvmlDeviceGetSerial, "serial", "165000000%lld", INDEX(device))
TEXT(nvmlDeviceGetUUID, "uuid", "GPU-0000000%lld", INDEX(device))
TEXT(nvmlDeviceGetVbiosVersion, "vbios", "96.00.%lld", 74)
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "width", 16)
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "max_width", 16)
NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, "generation", 5)
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, "max_generation", 5)
NUMBER(nvmlDeviceGetPcieReplayCounter, "replays", 60)
NUMBER(nvmlDeviceGetUtilizationRates, "busy", 0)
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus, "retirement_pending", ABSENT)

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, void *list) { return *count = 0; }
int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) { *major = 9; return *minor = 0; }
int nvmlDeviceGetMemoryInfo(Device device, unsigned long long *out) { *out = 80ULL << 30; return 0; }
int nvmlDeviceGetMigMode(Device device, unsigned *now, unsigned *next) { return number(device, "mig", 0, now); }
int nvmlDeviceGetTemperature(Device device, int sensor, unsigned *out) { return number(device, "heat", 35, out); }
int nvmlDeviceGetRepairStatus(Device device, unsigned *out) { return number(device, "repair", 0, out + 1); }

int nvmlDeviceGetTemperatureThreshold(Device device, int which, unsigned *out) {
    return number(device, which == 1 ? "heat_limit" : "memory_heat_limit", which == 1 ? 89 : 95, out);
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *few, unsigned *rows, unsigned *pending, unsigned *failed) {
    number(device, "remap_pending", 0, pending);
    number(device, "remap_failed", 0, failed);
    return number(device, "remapped_rows", 0, rows);
}

int nvmlDeviceGetTotalEccErrors(Device device, int uncorrected, int aggregate, long long *out) {
    return lookup(INDEX(device), aggregate ? "aggregate" : uncorrected ? "uncorrected" : "corrected", 0, out);
}

int nvmlDeviceGetSramEccErrorStatus(Device device, char *status) {  /* the flag follows twelve 8-byte slots */
    return number(device, "sram", 0, (unsigned *)(status + 96));
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, long long *out) {
    return lookup(INDEX(device), "reasons", 0x1, out);
}

int nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *up) {
    int status = number(device, "links", 18, up);
    *up = link < *up;
    return link < 18 ? status : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkErrorCounter(Device device, unsigned link, unsigned kind, long long *out) {
    const char *names[] = {"nvlink_replays", "nvlink_recoveries", "nvlink_crc", "nvlink_crc_data"};
    return lookup(INDEX(device), link ? "other_links" : names[kind], 0, out);
}

int nvmlDeviceGetGpuFabricInfo(Device device, unsigned *info) {  /* a UUID, the status, the clique, the state */
    number(device, "fabric_status", 0, info + 4);
    return number(device, "fabric", 3, info + 6);
}

int nvmlDeviceGetGpuFabricInfoV(Device device, unsigned *info) { return number(device, "fabric_mask", 0xaa, info + 8); }

struct Field { unsigned id, scope; long long time, latency; int type, status; long long value; };

int nvmlDeviceGetFieldValues(Device device, int count, struct Field *fields) {
    for (struct Field *each = fields; each < fields + count; each++) {
        char name[32];
        snprintf(name, sizeof name, "field%u", each->id);
        long long usual = each->id == 82 ? 40 : each->id == 230 || each->id >= 269 ? 0 : ABSENT;
        each->type = 3;
        each->status = lookup(INDEX(device), name, usual, &each->value);
    }
    return 0;
}
