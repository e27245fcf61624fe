/* Calls aarch64 code that lies in another process, on that process's memory. emulator.py is the other end.
 *
 * The first touch of a page faults. The handler asks for the page and maps it at the same address, so every
 * pointer stays valid. After a call, the pages go back in the order in which they came, and are unmapped.
 * Pages of code stay, which lets qemu keep their translation. */

#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_PAGES = 1 << 20 };
enum { DONE, WANTS_DATA, WANTS_CODE };

static char *borrowed[MOST_PAGES];
static volatile size_t borrowed_count;

static void receive(void *start, size_t size) {
    for (char *next = start, *end = next + size; next < end;) {
        ssize_t count = read(STDIN_FILENO, next, end - next);
        if (count <= 0) _exit(0);
        next += count;
    }
}

static void send(const void *start, size_t size) {
    if (write(STDOUT_FILENO, start, size) != (ssize_t)size) _exit(1);
}

static void on_fault(int number, siginfo_t *fault, void *context) {
    uint64_t address = (uint64_t)fault->si_addr;
    char *page = (char *)(address / PAGE * PAGE);
    int is_code = ((ucontext_t *)context)->uc_mcontext.pc / PAGE == address / PAGE;
    uint64_t request[] = {is_code ? WANTS_CODE : WANTS_DATA, address};
    send(request, sizeof request);

    int access = PROT_READ | PROT_WRITE | (is_code ? PROT_EXEC : 0);
    if (mmap(page, PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page) _exit(2);
    receive(page, PAGE);
    if (is_code) return;
    if (borrowed_count == MOST_PAGES) _exit(3);
    borrowed[borrowed_count++] = page;
}

/* The C library's memset uses `dc zva`, which qemu 7.2 does not resume correctly after a fault. */
static void *fill(void *start, int byte, size_t size) {
    for (volatile char *next = start, *end = next + size; next < end; next++) *next = byte;
    return start;
}

int main(void) {
    static char handler_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);

    uint64_t greeting[] = {getauxval(AT_HWCAP), (uint64_t)memcpy, (uint64_t)memmove, (uint64_t)fill};
    send(greeting, sizeof greeting);
    for (;;) {
        struct { void (*function)(uint64_t); uint64_t argument; } call;
        receive(&call, sizeof call);
        call.function(call.argument);

        uint64_t done[] = {DONE, 0};
        send(done, sizeof done);
        for (size_t i = 0; i < borrowed_count; i++) {
            send(borrowed[i], PAGE);
            munmap(borrowed[i], PAGE);
        }
        borrowed_count = 0;
    }
}
