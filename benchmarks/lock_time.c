/* Adds up the CPU time that threads spend holding Python's lock, and writes it to $LOCK_TIME_FILE.

   feed.py loads this with LD_PRELOAD. CPython signals one condition variable whenever a thread
   takes the lock, which is also the first that it ever signals. It signals another, which lies just
   before that one, whenever a thread drops the lock. A sampling profiler would also count the time
   for which a holder waits for a core. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static char *taken, *dropped;
static double held;
static __thread double since;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    if (!real) {
        real = dlsym(RTLD_NEXT, "pthread_cond_signal");
        taken = (char *)condition;
        dropped = taken - sizeof(pthread_mutex_t) - sizeof(pthread_cond_t);
    }
    if ((char *)condition == taken) since = now();
    if ((char *)condition == dropped) held += now() - since;
    return real(condition);
}

__attribute__((destructor)) static void report(void) {
    FILE *file = held ? fopen(getenv("LOCK_TIME_FILE"), "w") : NULL;
    if (file) {
        fprintf(file, "%f\n", held);
        fclose(file);
    }
}
