// Loaded by CUDA's driver, as CUDA_INJECTION64_PATH: notes each kernel's run, also inside a graph.
#include "events.h"

#include <cupti.h>
#include <string.h>

#define BUFFER_BYTES (1 << 20)

static uint64_t clock_offset;

static void CUPTIAPI give_buffer(uint8_t **buffer, size_t *size, size_t *most_records) {
    *buffer = calloc(1, BUFFER_BYTES);
    *size = BUFFER_BYTES;
    *most_records = 0;
}

static void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    struct event *events = malloc(used);  // smaller than the records that they come from
    size_t count = 0;
    CUpti_Activity *record = NULL;
    while (events && cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) {
        // Later versions of this record only add fields.
        CUpti_ActivityKernel4 *kernel = (CUpti_ActivityKernel4 *)record;
        if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || !kernel->start || !kernel->name) continue;
        uint64_t key = (uintptr_t)kernel->name;  // all runs of a kernel share the string
        char *line;
        if (is_new(key) && asprintf(&line, "%llu %s\n", (unsigned long long)key, kernel->name) > 0) {
            append(keys_path, line, strlen(line));
            free(line);
        }
        events[count++] = (struct event){kernel->start + clock_offset, kernel->end + clock_offset, key};
    }
    append(events_path, events, count * sizeof *events);
    free(events);
    free(buffer);
}

static pthread_mutex_t flushing = PTHREAD_MUTEX_INITIALIZER;

static void *flush_often(void *unused) {
    for (;;) {
        usleep(100000);
        pthread_mutex_lock(&flushing);
        cuptiActivityFlushAll(0);
        pthread_mutex_unlock(&flushing);
    }
    return NULL;
}

static void flush_at_exit(void) {
    pthread_mutex_lock(&flushing);  // for good: CUPTI is about to be unloaded
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

int InitializeInjection(void) {
    name_files();
    uint64_t now;
    CUptiResult result = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    if (!result) result = cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    if (!result) result = cuptiGetTimestamp(&now);
    if (result) {
        const char *name = "CUPTI_ERROR_UNKNOWN";
        cuptiGetResultString(result, &name);
        append(keys_path, name, strlen(name));
        return 1;
    }
    clock_offset = nanoseconds(clock_gettime, CLOCK_MONOTONIC) - now;
    pthread_t flusher;
    pthread_create(&flusher, NULL, flush_often, NULL);
    atexit(flush_at_exit);
    return 1;
}
