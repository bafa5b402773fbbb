// Preloaded into a launch: notes where each running thread is at each tick of the kernel's clock.
// Unlike perf it needs no rights. Timers of CPU time never wake a thread that sleeps.
#include "events.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#if defined(__x86_64__)
#define ADDRESS(context) (context)->uc_mcontext.gregs[REG_RIP]
#elif defined(__aarch64__)
#define ADDRESS(context) (context)->uc_mcontext.pc
#else
#error "the sampler knows only x86-64 and arm64"
#endif

struct start {
    void *(*function)(void *);
    void *argument;
};

static uint64_t tick;
static pthread_key_t timer_key;
static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static __thread timer_t timer;

static void sample(int signal, siginfo_t *info, void *context) {
    int saved = errno, cancel;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
    uint64_t now = nanoseconds(clock_gettime, CLOCK_MONOTONIC), address = ADDRESS((ucontext_t *)context);
    if (is_new(address >> 16)) copy_memory_map();  // a library may have been loaded since
    append(events_path, &(struct event){now - tick, now, address}, sizeof(struct event));
    pthread_setcancelstate(cancel, NULL);
    errno = saved;
}

static void stop_timer(void *unused) { timer_delete(timer); }

// A timer for each thread: before Linux 6.3, that of a process signals its main thread, running or not.
static void start_timer(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGPROF};
    event._sigev_un._tid = syscall(SYS_gettid);
    if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer)) return;
    pthread_setspecific(timer_key, &timer);
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, SIGPROF);
    pthread_sigmask(SIG_UNBLOCK, &ours, NULL);
    // Far shorter than a tick, so that it is due at each one.
    timer_settime(timer, 0, &(struct itimerspec){{0, 10000}, {0, 10000}}, NULL);
}

static void prepare(void) {
    tick = nanoseconds(clock_getres, CLOCK_MONOTONIC_COARSE);
    name_files();
    copy_memory_map();
    pthread_key_create(&timer_key, stop_timer);
    sigaction(SIGPROF, &(struct sigaction){.sa_sigaction = sample, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    pthread_atfork(NULL, NULL, start_timer);  // a fork has the same addresses, so it shares the files
}

__attribute__((constructor)) static void begin(void) {
    pthread_once(&prepared, prepare);
    start_timer();
}

static void *sampled(void *given) {
    struct start start = *(struct start *)given;
    free(given);
    start_timer();
    return start.function(start.argument);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    struct start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (struct start){function, argument};
    pthread_once(&prepared, prepare);  // another library's constructor may get here first
    int error = create(thread, attributes, sampled, start);
    if (error) free(start);
    return error;
}
