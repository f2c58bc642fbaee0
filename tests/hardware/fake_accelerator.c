/* A pluggable device of type GPU, made of host memory. Above it, TensorFlow's placement, allocator
   and out-of-memory errors are the real ones. It holds variables, and has no kernels of its own.
   FAKE_GPUS is how many there are. Each has 1 GB. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

typedef const SP_Device *Device;
typedef SP_DeviceMemoryBase Memory;

static void nothing() {}
static void *take(Device device, uint64_t size) { return aligned_alloc(256, (size | 255) + 1); }
static void give_back(Device device, void *memory) { free(memory); }

static void allocate(Device device, uint64_t size, int64_t space, Memory *memory) {
    *memory = (Memory){SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, NULL, take(device, size), size};
}

static void deallocate(Device device, Memory *memory) { free(memory->opaque); }
static TF_Bool no_statistics(Device device, SP_AllocatorStats *statistics) { return false; }

static TF_Bool memory_usage(Device device, int64_t *unused, int64_t *total) {
    *unused = *total = 1000000000;
    return true;
}

static void create(Device device, void **handle, TF_Status *status) { *handle = malloc(1); }
static void create_with(Device device, const void *options, void **handle) { *handle = malloc(1); }
static SE_EventStatus event_status(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }

static void copy_out(Device device, void *to, const Memory *from, uint64_t size) {
    memcpy(to, from->opaque, size);
}

static void copy_in(Device device, Memory *to, const void *from, uint64_t size) {
    memcpy(to->opaque, from, size);
}

static void copy_over(Device device, Memory *to, const Memory *from, uint64_t size) {
    memcpy(to->opaque, from->opaque, size);
}

#define QUEUED(copy) \
    static void queued_##copy(Device device, SP_Stream stream, void *to, void *from, uint64_t n) { \
        copy(device, to, from, n); \
    }
QUEUED(copy_out)
QUEUED(copy_in)
QUEUED(copy_over)

static TF_Bool call_back(Device device, SP_Stream stream, SE_StatusCallbackFn call, void *argument) {
    TF_Status *status = TF_NewStatus();
    call(argument, status);
    TF_DeleteStatus(status);
    return true;
}

static void count_devices(const SP_Platform *platform, int *count, TF_Status *status) {
    *count = atoi(getenv("FAKE_GPUS"));
}

static void create_device(const SP_Platform *platform, SE_CreateDeviceParams *made, TF_Status *_) {
    made->device->ordinal = made->ordinal;
    made->device->hardware_name = "Simulated GPU";
}

static void create_executor(const SP_Platform *platform, SE_CreateStreamExecutorParams *made,
                            TF_Status *status) {
    /* Every callback that is not named below has nothing to do. */
    SP_StreamExecutor *executor = made->stream_executor;
    for (void **slot = (void **)&executor->allocate; slot < (void **)(executor + 1); slot++)
        *slot = nothing;
#ifdef SP_STREAM_OPTIONS_STRUCT_SIZE
    executor->create_stream_with_options = (void *)create_with;
#endif
    executor->allocate = allocate;
    executor->deallocate = deallocate;
    executor->host_memory_allocate = take;
    executor->host_memory_deallocate = give_back;
    executor->get_allocator_stats = no_statistics;
    executor->device_memory_usage = memory_usage;
    executor->create_stream = (void *)create;
    executor->create_event = (void *)create;
    executor->get_event_status = event_status;
    executor->sync_memcpy_dtoh = (void *)copy_out;
    executor->sync_memcpy_htod = (void *)copy_in;
    executor->sync_memcpy_dtod = (void *)copy_over;
    executor->memcpy_dtoh = (void *)queued_copy_out;
    executor->memcpy_htod = (void *)queued_copy_in;
    executor->memcpy_dtod = (void *)queued_copy_over;
    executor->host_callback = call_back;
}

static uint64_t nanoseconds(SP_Timer timer) { return 0; }

static void create_timer(const SP_Platform *platform, SP_TimerFns *timer, TF_Status *status) {
    timer->nanoseconds = nanoseconds;
}

void SE_InitPlugin(SE_PlatformRegistrationParams *plugin, TF_Status *status) {
    plugin->platform->name = "SIMULATED";
    plugin->platform->type = "GPU";
    plugin->platform->use_bfc_allocator = true;
    SP_PlatformFns *functions = plugin->platform_fns;
    for (void **slot = (void **)&functions->get_device_count; slot < (void **)(functions + 1); slot++)
        *slot = nothing;
    functions->get_device_count = count_devices;
    functions->create_device = create_device;
    functions->create_stream_executor = create_executor;
    functions->create_timer_fns = create_timer;
    plugin->destroy_platform = (void *)nothing;
    plugin->destroy_platform_fns = (void *)nothing;
}
