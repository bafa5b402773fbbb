// Preloaded into a launch: moves its heap, and gives it a clock that stands still while it is stopped.
// preloaded.py describes the two variables that it reads.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 8, "32-bit systems have two of each of these functions");

#define SECOND 1000000000L
// Calls the C library's own function.
#define NEXT(name) ({ static __typeof__(name) *next; if (!next) next = find(#name); next; })

static const volatile struct { int64_t stopped, haste, hastened_since; } *shared;
static __typeof__(clock_gettime) *real_gettime;
static void *volatile heap_offset;

static void *find(const char *name) {
#ifdef __GLIBC__
    void *newer = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");  // dlsym may give the obsolete condition variables
    if (newer) return newer;
#endif
    return dlsym(RTLD_NEXT, name);
}

// Another library's constructor may read the clock before ours has run, so this allocates nothing.
static int is_ours(clockid_t clock) {
    static int has_looked;
    if (!has_looked) {
        const char *path = getenv("PERFBISECT_CLOCK");
        int file = path ? open(path, O_RDONLY) : -1;
        if (file >= 0) {
            void *page = mmap(NULL, sizeof *shared, PROT_READ, MAP_SHARED, file, 0);
            if (page != MAP_FAILED) shared = page;
            close(file);
        }
        has_looked = 1;
    }
    return shared && clock >= 0 && clock != CLOCK_PROCESS_CPUTIME_ID && clock != CLOCK_THREAD_CPUTIME_ID;
}

__attribute__((constructor)) static void begin(void) {
    const char *bytes = getenv("PERFBISECT_HEAP_OFFSET");
    if (bytes) heap_offset = malloc(atoi(bytes));
    real_gettime = find("clock_gettime");
    is_ours(CLOCK_MONOTONIC);
}

// Otherwise a program with the address sanitizer refuses to start behind this library.
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

static int64_t nanoseconds(const struct timespec *time) { return time->tv_sec * SECOND + time->tv_nsec; }

static struct timespec later(const struct timespec *time, int64_t by) {
    int64_t part = time->tv_nsec + by % SECOND + SECOND;
    time_t seconds;  // a wait without end may be spelled as the largest time
    if (__builtin_add_overflow(time->tv_sec, by / SECOND + part / SECOND - 1, &seconds)) return *time;
    return (struct timespec){seconds, part % SECOND};
}

static int real_time(clockid_t clock, struct timespec *time) {
    return real_gettime ? real_gettime(clock, time) : syscall(SYS_clock_gettime, clock, time);
}

// How far our clock is behind the real one.
static int64_t lag(void) {
    if (!shared->haste) return shared->stopped;
    struct timespec now;
    real_time(CLOCK_MONOTONIC, &now);
    return shared->haste * (shared->hastened_since - nanoseconds(&now));
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!is_ours(clock)) return real_time(clock, time);
    int64_t stopped, behind;
    do {  // a stop may fall between the readings
        stopped = shared->stopped;
        if (real_time(clock, time)) return -1;
        behind = lag();
    } while (stopped != shared->stopped);
    *time = later(time, -behind);
    return 0;
}

// The C library's other clocks do not go through the function above.

int gettimeofday(struct timeval *time, void *zone) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (time) *time = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
    return zone ? syscall(SYS_gettimeofday, NULL, zone) : 0;
}

time_t time(time_t *copy) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return copy ? *copy = now.tv_sec : now.tv_sec;
}

// A sleep goes by our clock too, or it would pass while the launch is stopped.

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    if (!is_ours(clock)) return NEXT(clock_nanosleep)(clock, flags, time, left);
    struct timespec now, end = *time;
    clock_gettime(clock, &now);
    if (!(flags & TIMER_ABSTIME)) end = later(time, nanoseconds(&now));
    for (;;) {
        struct timespec rest = later(&end, -nanoseconds(&now));
        if (rest.tv_sec < 0) return 0;
        int error = NEXT(clock_nanosleep)(clock, 0, &rest, flags & TIMER_ABSTIME ? NULL : left);
        if (error) return error;
        clock_gettime(clock, &now);
    }
}

int nanosleep(const struct timespec *time, struct timespec *left) {
    int error = clock_nanosleep(CLOCK_MONOTONIC, 0, time, left);
    if (error) errno = error;
    return error ? -1 : 0;
}

int usleep(useconds_t time) { return nanosleep(&(struct timespec){time / 1000000, time % 1000000 * 1000}, NULL); }

// A deadline on our clock would be past on the real one.

#define REAL(deadline) (deadline && is_ours(CLOCK_MONOTONIC) ? (struct timespec[]){later(deadline, lag())} : deadline)

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    return NEXT(pthread_cond_timedwait)(condition, mutex, REAL(deadline));
}

int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    return NEXT(pthread_cond_clockwait)(condition, mutex, clock, REAL(deadline));
}

int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    return NEXT(sem_timedwait)(semaphore, REAL(deadline));
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    return NEXT(sem_clockwait)(semaphore, clock, REAL(deadline));
}
