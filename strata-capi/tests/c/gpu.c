/* An engine on the simulated GPU, which the environment names. The compiler is told the numbers of its knobs. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>

#include "check.h"

static int knobs;

static void turn(int knob, int64_t value) { CHECK(pwrite(knobs, &value, 8, knob * 8) == 8); }

static int64_t objects(void) {
    int64_t count;
    CHECK(pread(knobs, &count, 8, OBJECTS * 8) == 8);
    return count;
}

static void the_gpu_is_listed(void) {
    strata_config *config = new_config();
    const strata_device **devices;
    OK(strata_config_devices, config, &devices);
    size_t index = 0;
    while (!devices[index]->selected) CHECK(devices[++index] != NULL);
    const strata_device *device = devices[index];
    SAME(device->backend, "hip");
    CHECK(device->index == 0 && *device->name && *device->architecture && device->vram_bytes == 4ull << 30);
    strata_free(devices);
    strata_config_free(config);
}

static sum vram_is_given_back_and_taken_again(const strata_engine *engine) {
    const sum answer = finish(submit(engine, STORY(2)));
    const int64_t loaded = objects();
    OK(strata_engine_release_vram, engine);
    const int64_t released = objects();
    turn(VRAM_BYTES, 1 << 20);
    FAILS(STRATA_OUT_OF_MEMORY, "VRAM", strata_engine_reclaim_vram, engine);
    turn(VRAM_BYTES, 4ll << 30);
    OK(strata_engine_reclaim_vram, engine);
    CHECK(released < loaded && objects() > released);
    OK(strata_engine_release_vram, engine);
    CHECK(same_answer(answer, finish(submit(engine, STORY(2)))));
    return answer;
}

static void a_failed_gpu_is_a_status(const strata_engine *engine) {
    char *json;
    turn(FAIL_IN, 1);
    strata_stream *stream = submit(engine, STORY(2));
    FAILS(STRATA_DEVICE_FAILED, "failed", strata_stream_collect_json, stream, &json);
    FAILS(STRATA_DEVICE_FAILED, "failed", strata_engine_health, engine);
    strata_stream_free(stream);
}

int main(int argc, char **argv) {
    model = argv[argc - 1];
    knobs = openat(open(getenv("STRATA_LIBRARY_DIRS"), O_PATH), "knobs", O_RDWR);
    the_gpu_is_listed();

    strata_engine *engine = open_with("expert_cache", "20");
    const sum answer = vram_is_given_back_and_taken_again(engine);
    a_failed_gpu_is_a_status(engine);
    strata_engine_free(engine);

    /* This one has all its experts in VRAM. */
    engine = open_engine();
    CHECK(same_answer(answer, vram_is_given_back_and_taken_again(engine)));
    strata_engine_free(engine);
}
