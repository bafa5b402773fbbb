// Preloaded into a launch: notes the stack of a thread that crashes, or at a given time that of every thread.
// A frame is an event. Its start tells its stack from the others, and its end is the thread's CPU time.
#include "events.h"

#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unwind.h>

#define MOST_FRAMES 256
#define STUCK (SIGRTMAX - 3)

struct walk {
    struct event frame;
    int count;
};

// Each frame is written at once, since a damaged stack may crash the unwinder.
static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *given) {
    struct walk *walk = given;
    int was_interrupted = 0;
    uint64_t address = _Unwind_GetIPInfo(context, &was_interrupted);
    if (!walk->count && !was_interrupted) return _URC_NO_REASON;  // this is our own handler
    if (!address) return _URC_END_OF_STACK;
    walk->frame.key = was_interrupted ? address : address - 1;  // a return address lies after its call
    append(events_path, &walk->frame, sizeof walk->frame);
    return ++walk->count < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void note_stack(void) {
    struct walk walk = {{.start = nanoseconds(clock_gettime, CLOCK_MONOTONIC),
                         .end = nanoseconds(clock_gettime, CLOCK_THREAD_CPUTIME_ID)}};
    _Unwind_Backtrace(note_frame, &walk);
}

static int is_first_to_stop(void) {
    static int has_stopped;
    return !__atomic_exchange_n(&has_stopped, 1, __ATOMIC_SEQ_CST);
}

static void wait_for_the_end(void) {
    for (;;) pause();
}

// After a call through a bad pointer there is no code to unwind, so begin at the caller.
static void leave_bad_call(const siginfo_t *info, mcontext_t *registers) {
#if defined(__x86_64__)
    if ((greg_t)info->si_addr != registers->gregs[REG_RIP]) return;
    registers->gregs[REG_RIP] = *(greg_t *)registers->gregs[REG_RSP] - 1;
    registers->gregs[REG_RSP] += sizeof(greg_t);
#elif defined(__aarch64__)
    if ((uint64_t)info->si_addr == registers->pc) registers->pc = registers->regs[30] - 4;
#endif
}

static void crashed(int number, siginfo_t *info, void *context) {
    if (!is_first_to_stop()) wait_for_the_end();
    signal(number, SIG_DFL);
    copy_memory_map();
    if (number == SIGSEGV) leave_bad_call(info, &((ucontext_t *)context)->uc_mcontext);
    note_stack();
    raise(number);  // it arrives when this handler returns
}

// opendir would allocate, and the stuck thread may hold the heap's lock.
static void signal_other_threads(void) {
    struct entry { uint64_t inode, offset; unsigned short size; char type, name[]; };
    _Alignas(struct entry) char entries[4096];
    int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        for (char *next = entries; next < entries + size; next += ((struct entry *)next)->size) {
            int thread = atoi(((struct entry *)next)->name);
            if (thread && thread != syscall(SYS_gettid)) syscall(SYS_tgkill, getpid(), thread, STUCK);
        }
    }
    close(folder);
}

// It never returns, as the signal would end a sleep and so let the program go on.
static void stuck(int number, siginfo_t *info, void *context) {
    if (is_first_to_stop()) {
        copy_memory_map();
        signal_other_threads();
    }
    note_stack();
    wait_for_the_end();
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction earlier, ours = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!sigaction(number, NULL, &earlier) && earlier.sa_handler == SIG_DFL) sigaction(number, &ours, NULL);
}

// A fork has neither its parent's timer nor its pid.
static void begin_process(void) {
    name_files();
    const char *second = getenv("PERFBISECT_STUCK_AT");  // by CLOCK_MONOTONIC
    if (!second) return;
    handle(STUCK, stuck);
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = STUCK};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer)) return;
    timer_settime(timer, TIMER_ABSTIME, &(struct itimerspec){.it_value = {atol(second)}}, NULL);
}

static _Unwind_Reason_Code stop_at_once(struct _Unwind_Context *context, void *unused) { return _URC_END_OF_STACK; }

__attribute__((constructor)) static void begin(void) {
    _Unwind_Backtrace(stop_at_once, NULL);  // its first use is not safe in a handler
    begin_process();
    pthread_atfork(NULL, NULL, begin_process);
    if (getenv("PERFBISECT_STUCK_AT")) return;
    static char spare_stack[1 << 17];  // the main thread may have overflowed its own
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL);
    const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) handle(crashes[i], crashed);
}

// Otherwise a program with the address sanitizer refuses to start behind this library.
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
