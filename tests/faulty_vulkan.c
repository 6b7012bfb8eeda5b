// Stands in for the Vulkan loader, and fails as drivers do. The file named by WAVO_TEST_FAULT says how, from when on:
//   lose      the device is reset after the next submission
//   cancel    submissions succeed, but their work is dropped
//   hang      no work is ever reported as done
//   stop      the whole process freezes in a submission
//   crash     the driver reads a bad address
//   zeros     every timestamp is zero
//   limit N   there is no memory for a storage buffer of more than N bytes
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OUT_OF_DEVICE_MEMORY (-2)
#define DEVICE_LOST (-4)
#define STORAGE_BUFFER 0x20

// The beginnings of VkSubmitInfo and VkBufferCreateInfo.
struct Submission { int type; void *next; uint32_t wait_count; void *waits, *stages; uint32_t command_buffer_count; };
struct BufferInfo { int type; void *next; uint32_t flags; uint64_t size; uint32_t usage; };

static void *(*real_device_function)(void *, const char *);
static int (*real_submit)(void *, uint32_t, struct Submission *, void *);
static int (*real_progress)(void *, void *, uint64_t *);
static int (*real_wait)(void *, void *, uint64_t);
static int (*real_create_buffer)(void *, struct BufferInfo *, void *, void *);
static void (*real_copy_queries)(void *, void *, uint32_t, uint32_t, void *, uint64_t, uint64_t, uint32_t);
static void (*real_fill)(void *, void *, uint64_t, uint64_t, uint32_t);
static int was_reset;
static unsigned long limit;

static int fault_is(const char *name) {
    char word[16] = "";
    FILE *file = fopen(getenv("WAVO_TEST_FAULT"), "r");
    if (!file) return 0;
    fscanf(file, "%15s %lu", word, &limit);
    fclose(file);
    return strcmp(word, name) == 0;
}

static int faulty_submit(void *queue, uint32_t count, struct Submission *first, void *fence) {
    if (was_reset) return DEVICE_LOST;
    was_reset = fault_is("lose");
    if (fault_is("crash")) raise(SIGSEGV), raise(SIGSEGV);  // Rust's handler takes the first
    if (fault_is("stop")) raise(SIGSTOP);
    if (fault_is("cancel")) first->command_buffer_count = 0;
    return real_submit(queue, count, first, fence);
}

static int faulty_progress(void *device, void *semaphore, uint64_t *value) {
    static uint64_t reported;
    if (was_reset) return DEVICE_LOST;
    int status = fault_is("hang") ? 0 : real_progress(device, semaphore, &reported);
    *value = reported;
    return status;
}

static int faulty_wait(void *device, void *semaphores, uint64_t timeout) {
    return was_reset ? DEVICE_LOST : real_wait(device, semaphores, timeout);
}

static int faulty_create_buffer(void *device, struct BufferInfo *info, void *allocator, void *buffer) {
    if (info->usage & STORAGE_BUFFER && fault_is("limit") && info->size > limit) return OUT_OF_DEVICE_MEMORY;
    return real_create_buffer(device, info, allocator, buffer);
}

static void faulty_copy_queries(void *commands, void *pool, uint32_t first, uint32_t count,
                                void *buffer, uint64_t offset, uint64_t stride, uint32_t flags) {
    if (fault_is("zeros")) real_fill(commands, buffer, offset, count * stride, 0);
    else real_copy_queries(commands, pool, first, count, buffer, offset, stride, flags);
}

#define REPLACE(prefix, job) \
    if (function && strncmp(name, prefix, strlen(prefix)) == 0) { real_##job = function; return faulty_##job; }

static void *faulty_device_function(void *device, const char *name) {
    void *function = real_device_function(device, name);
    if (strcmp(name, "vkQueueSubmit") == 0) REPLACE("vkQueueSubmit", submit)
    if (strcmp(name, "vkCreateBuffer") == 0) REPLACE("vkCreateBuffer", create_buffer)
    REPLACE("vkGetSemaphoreCounterValue", progress)
    REPLACE("vkWaitSemaphores", wait)
    if (!real_fill) real_fill = real_device_function(device, "vkCmdFillBuffer");
    REPLACE("vkCmdCopyQueryPoolResults", copy_queries)
    return function;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *(*real)(void *, const char *) = dlsym(dlopen(LOADER, RTLD_NOW | RTLD_DEEPBIND), "vkGetInstanceProcAddr");
    void *function = real(instance, name);
    REPLACE("vkGetDeviceProcAddr", device_function)
    return function;
}
