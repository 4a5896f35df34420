/* A hundred engines, one after another, leave the process as large as the first few did. */

#define _GNU_SOURCE
#include <dirent.h>
#include <malloc.h>
#include <unistd.h>

#include "check.h"

typedef struct {
    long resident_bytes, threads, descriptors, vram_mib;
} size;

static long entries(const char *path) {
    long count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) ++count;
    closedir(folder);
    return count;
}

/* 0 without an NVIDIA card. */
static long vram_mib(void) {
    long mib;
    FILE *tool = popen("nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits 2>&1", "r");
    if (fscanf(tool, "%ld", &mib) != 1) mib = 0;
    pclose(tool);
    return mib;
}

static size measure(void) {
    long pages;
    /* A thread that has been joined may be listed for a moment longer. */
    usleep(200000);
    malloc_trim(0);
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return (size){pages * getpagesize(), entries("/proc/self/task"), entries("/proc/self/fd"), vram_mib()};
}

static void cycle(void) {
    int descriptor;
    strata_engine *engine = open_engine();
    CHECK(finish(submit(engine, STORY(2))).tokens == 2);
    strata_stream *unfinished = submit(engine, STORY(4000));
    OK(strata_stream_descriptor, unfinished, &descriptor);
    strata_engine_free(engine);
    strata_stream_free(unfinished);
}

int main(int argc, char **argv) {
    model = argv[argc - 1];
    for (int count = 0; count < 5; ++count) cycle();
    const size before = measure();
    for (int count = 0; count < 100; ++count) cycle();
    const size after = measure();
    CHECK(after.threads == before.threads && after.descriptors == before.descriptors);
    CHECK(after.resident_bytes < before.resident_bytes + (4 << 20) && after.vram_mib <= before.vram_mib + 4);
}
