// What a profiled process leaves in FOLDER. Both files grow as it runs, since a server is killed.
// PID.events holds `struct event`s. PID.keys holds text that says what their keys stand for.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

struct event {
    uint64_t start, end, key;  // nanoseconds of CLOCK_MONOTONIC
};

static char events_path[4200], keys_path[4200];

static void name_files(void) {
    snprintf(events_path, sizeof events_path, "%s/%d.events", FOLDER, (int)getpid());
    snprintf(keys_path, sizeof keys_path, "%s/%d.keys", FOLDER, (int)getpid());
}

// Opened each time, as the program may close descriptors that it does not know. Safe in a signal handler.
static void append(const char *path, const void *bytes, size_t size) {
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (file < 0) return;
    (void)!write(file, bytes, size);
    close(file);
}

// Each read gives whole lines, so two threads may do this at once.
static void copy_memory_map(void) {
    char text[8192];
    int map = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (ssize_t size; (size = read(map, text, sizeof text)) > 0;) append(keys_path, text, size);
    close(map);
}

// A key may be called new twice, which only repeats its text.
static int is_new(uint64_t key) {
    static uint64_t seen[8191];
    return __atomic_exchange_n(&seen[key % 8191], key, __ATOMIC_RELAXED) != key;
}

static uint64_t nanoseconds(int (*read_clock)(clockid_t, struct timespec *), clockid_t clock) {
    struct timespec time;
    read_clock(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}
