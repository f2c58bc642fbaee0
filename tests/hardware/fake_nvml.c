/* Stands in for NVIDIA's driver library under the real pynvml. It is built against NVIDIA's header,
   so its layouts are theirs. A test fills its table through fake_set; what the table lacks is not
   supported. Devices from FIRST_INSTANCE on are MIG instances. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <math.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { FIRST_INSTANCE = 16, DRIVER = 31, DEVICES, KEYS = 96, PROCESSES = 8 };

typedef struct { char key[40]; double value, per_second, since; } Entry;
struct nvmlDevice_st { char name[96]; volatile int count; Entry entries[KEYS]; };
struct nvmlGpmSample_st { nvmlDevice_t device; double time; };
static struct nvmlDevice_st devices[DEVICES];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static Entry *find(nvmlDevice_t device, const char *key) {
    for (int i = 0; i < device->count; i++)
        if (!strcmp(device->entries[i].key, key)) return &device->entries[i];
    return NULL;
}

static double get(nvmlDevice_t device, const char *key) {
    Entry *entry = find(device, key);
    return entry ? entry->value + entry->per_second * (now() - entry->since) : NAN;
}

static double numbered(nvmlDevice_t device, const char *name, int number) {
    char key[40];
    snprintf(key, sizeof key, "%s_%d", name, number);
    return get(device, key);
}

/* A counter goes on from where it is. */
void fake_set(int device, const char *key, double value, double per_second) {
    Entry *entry = find(&devices[device], key), made = {"", value, per_second, now()};
    strcpy(made.key, key);
    if (entry && (per_second || entry->per_second)) made.value = get(&devices[device], key);
    if (entry) *entry = made;
    else devices[device].entries[devices[device].count] = made, devices[device].count++;
}

void fake_name(int device, const char *name) { strcpy(devices[device].name, name); }
void fake_reset(void) { memset(devices, 0, sizeof devices); }

#define ALIVE(device) \
    while (get(device, "hangs") > 0) usleep(10000); \
    if (get(device, "error") > 0) return get(device, "error")
#define READ(target, found) do { \
    double value_ = found; \
    if (isnan(value_)) return NVML_ERROR_NOT_SUPPORTED; \
    target = value_; \
} while (0)
#define PLAIN(function, key) \
    nvmlReturn_t nvmlDeviceGet##function(nvmlDevice_t device, unsigned *result) { \
        ALIVE(device); READ(*result, get(device, key)); return NVML_SUCCESS; \
    }
#define CHOSEN(function, Choice, key) \
    nvmlReturn_t nvmlDeviceGet##function(nvmlDevice_t device, Choice choice, unsigned *result) { \
        ALIVE(device); READ(*result, get(device, key)); return NVML_SUCCESS; \
    }

PLAIN(PowerUsage, "power_mw")
PLAIN(EnforcedPowerLimit, "power_limit_mw")
PLAIN(PowerManagementDefaultLimit, "default_power_limit_mw")
PLAIN(CurrPcieLinkGeneration, "generation")
PLAIN(CurrPcieLinkWidth, "width")
PLAIN(MaxPcieLinkGeneration, "max_generation")
PLAIN(MaxPcieLinkWidth, "max_width")
PLAIN(PcieReplayCounter, "replays")
PLAIN(MaxMigDeviceCount, "instances")
PLAIN(GpuInstanceId, "gpu_instance")
PLAIN(ComputeInstanceId, "compute_instance")
CHOSEN(ClockInfo, nvmlClockType_t, choice == NVML_CLOCK_SM ? "clock" : choice == NVML_CLOCK_MEM ? "memory_clock" : "")
CHOSEN(MaxClockInfo, nvmlClockType_t, choice == NVML_CLOCK_SM ? "max_clock" : "")
CHOSEN(TemperatureThreshold, nvmlTemperatureThresholds_t, choice == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN ? "slowdown_temperature" : "")
CHOSEN(PcieThroughput, nvmlPcieUtilCounter_t, choice == NVML_PCIE_UTIL_RX_BYTES ? "rx_kb" : "tx_kb")
CHOSEN(Temperature, nvmlTemperatureSensors_t, "temperature")

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { ALIVE(&devices[DRIVER]); return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t code) { return "Unknown Error"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; *count < FIRST_INSTANCE && devices[*count].name[0];) ++*count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    *device = &devices[index];
    return get(*device, "error") > 0 ? get(*device, "error") : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    snprintf(name, length, "%s", device->name);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    int index = device - devices;
    snprintf(uuid, length, "%s-abc%02x000-0000-0000-0000-000000000000", index < FIRST_INSTANCE ? "GPU" : "MIG", index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    *minor = 0;
    READ(*major, get(device, "capability"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    READ(*current = *pending, get(device, "instances"));
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *instance) {
    *instance = &devices[FIRST_INSTANCE + index];
    return (*instance)->name[0] ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    ALIVE(device);
    READ(rates->gpu, get(device, "utilization"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ALIVE(device);
    READ(memory->total, get(device, "total"));
    READ(memory->used, get(device, "used") + fmax(get(device, "reserved"), 0));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *found) {
    ALIVE(device);
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < PROCESSES; i++) {
        double pid = numbered(device, "pid", i), held = numbered(device, "held", i);
        if (!(pid > 0)) continue;
        if (*count < room)
            found[*count] = (nvmlProcessInfo_t){pid, isnan(held) ? (unsigned long long)NVML_VALUE_NOT_AVAILABLE : (unsigned long long)held};
        ++*count;
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

/* Like the real one, it leaves idle processes out. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *found, unsigned *count, unsigned long long since) {
    ALIVE(device);
    if (isnan(get(device, "utilization"))) return NVML_ERROR_NOT_SUPPORTED;
    unsigned room = found ? *count : 0, busy = 0;
    for (int i = 0; i < PROCESSES; i++) {
        double pid = numbered(device, "pid", i), sm = numbered(device, "sm", i);
        if (!(pid > 0 && sm > 0)) continue;
        /* In a container, some drivers give samples the host's numbers. */
        if (numbered(device, "sampled_as", i) > 0) pid = numbered(device, "sampled_as", i);
        if (busy < room) found[busy] = (nvmlProcessUtilizationSample_t){.pid = pid, .timeStamp = since + 1, .smUtil = sm};
        busy++;
    }
    *count = busy;
    return !busy ? NVML_ERROR_NOT_FOUND : busy > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *bits) {
    ALIVE(device);
    READ(*bits, get(device, "reasons"));
    return NVML_SUCCESS;
}

static const char *field_key(nvmlFieldValue_t *field) {
    int is_total = field->scopeId == 0xFFFFFFFF;
    switch (field->fieldId) {
    case NVML_FI_DEV_NVLINK_LINK_COUNT: return "links";
    case NVML_FI_DEV_NVLINK_GET_SPEED: return "link_mb_per_s";
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: return is_total ? "link_tx_kib" : "";
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: return is_total ? "link_rx_kib" : "";
    case NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY:
    case NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY: return "link_quiet_errors";
    case NVML_FI_DEV_NVLINK_ERROR_DL_CRC: return field->scopeId == 2 ? "link_errors" : "link_quiet_errors";
    default: return "";
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    ALIVE(device);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        double value = get(device, field_key(field));
        field->nvmlReturn = isnan(value) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = isnan(value) ? 0 : value;
    }
    return NVML_SUCCESS;
}

/* Driver 515 has none of the rest. */
#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *bits) {
    return nvmlDeviceGetCurrentClocksThrottleReasons(device, bits);
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading) {
    ALIVE(device);
    if (reading->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(reading->temperature, get(device, "temperature"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ALIVE(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(memory->total, get(device, "total"));
    READ(memory->used, get(device, "used"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    support->isSupportedDevice = get(device, "capability") >= 9;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return NVML_SUCCESS; }

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    ALIVE(device);
    *sample = (struct nvmlGpmSample_st){device, now()};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned number, nvmlGpmSample_t sample) {
    for (int i = FIRST_INSTANCE; i < DRIVER; i++)
        if (get(&devices[i], "gpu_instance") == number) return nvmlGpmSampleGet(&devices[i], sample);
    return NVML_ERROR_INVALID_ARGUMENT;
}

static const char *gpm_key(unsigned metric) {
    switch (metric) {
    case NVML_GPM_METRIC_SM_UTIL: return "gpm_sm";
    case NVML_GPM_METRIC_ANY_TENSOR_UTIL: return "gpm_tensor";
    case NVML_GPM_METRIC_DRAM_BW_UTIL: return "gpm_dram";
    case NVML_GPM_METRIC_PCIE_TX_PER_SEC: return "gpm_tx_mib";
    case NVML_GPM_METRIC_PCIE_RX_PER_SEC: return "gpm_rx_mib";
    default: return "";
    }
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (request->sample2->time - request->sample1->time < 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        metric->value = get(request->sample2->device, gpm_key(metric->metricId));
        metric->nvmlReturn = isnan(metric->value) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
    }
    return NVML_SUCCESS;
}
#endif
