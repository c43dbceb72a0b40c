// A warp on a CPU. Its 32 threads are fibers, and each runs until it must wait for the others.
//
// Usage: program THREADS RUNS COUNT < own and shared words > out words
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#define _XOPEN_SOURCE 700
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline
#define __shared__ static

static int current;
static bool is_started[32];
static ucontext_t starts[32];
static jmp_buf waiting[32];  // far quicker than swapcontext, which calls the operating system

static void __syncwarp() {
    if (_setjmp(waiting[current])) return;
    current = (current + 1) % 32;
    if (is_started[current]) _longjmp(waiting[current], 1);
    is_started[current] = true;
    setcontext(&starts[current]);
}

// Two buffers take turns, so that a shuffle needs only one wait.
template <class T> T __shfl_sync(unsigned, T x, int from) {
    static T offered[2][32];
    static int turn[32];
    offered[turn[current] ^= 1][current] = x;
    __syncwarp();
    return offered[turn[current]][from % 32];
}

// CUDA has this and C does not. Newton's method starts from the tail's leading term.
template <class T> T erfinv(T y) {
    const double size = fabs(y);
    if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
    double x = sqrt(-log((1 - size) * (1 + size)));
    for (int i = 0; i < 12; ++i)
        x += (size < 0.5 ? size - erf(x) : erfc(x) - (1 - size)) * exp(x * x) / M_2_SQRTPI;
    return copysign(x, y);
}

#include "kernel.cu"

static int threads, runs, count;
static unsigned *shared, *own, *out;

static void run_thread() {
    for (int first = 0; first < threads; first += 32) {
        rescrl::advance(first + current, runs, count, shared, own, out);
        __syncwarp();
    }
    fwrite(out, 4, size_t(runs) * rescrl::OUT_WORDS, stdout);
    _Exit(fflush(stdout));
}

// Each buffer has its exact size, so that a sanitiser sees any access past its end.
static unsigned* read_words(size_t size) {
    unsigned* words = (unsigned*)malloc(4 * size);
    if (fread(words, 4, size, stdin) != size) exit(1);
    return words;
}

int main(int, char** arguments) {
    threads = atoi(arguments[1]), runs = atoi(arguments[2]), count = atoi(arguments[3]);
    own = read_words(size_t(runs) * rescrl::OWN_WORDS), shared = read_words(rescrl::SHARED_WORDS);
    out = (unsigned*)calloc(size_t(runs) * rescrl::OUT_WORDS, 4);
    for (ucontext_t& start : starts) {
        getcontext(&start);
        start.uc_stack.ss_sp = malloc(start.uc_stack.ss_size = 1 << 22);
        makecontext(&start, run_thread, 0);
    }
    is_started[0] = true;
    setcontext(&starts[0]);
}
