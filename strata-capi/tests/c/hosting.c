/* The library as a guest: configs, callbacks, threads, event loops and the order of freeing. */

#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "check.h"

static void has_setting(const strata_config *config, const char *key, const char *value, const char *source) {
    const strata_setting **settings;
    OK(strata_config_settings, config, &settings);
    size_t index = 0;
    while (strcmp(settings[index]->key, key) != 0) CHECK(settings[++index] != NULL);
    const strata_setting *setting = settings[index];
    SAME(setting->value, value);
    SAME(setting->source, source);
    CHECK(*setting->help && *setting->effect && strcasecmp(setting->variable + strlen("STRATA_"), key) == 0);
    strata_free(settings);
}

static void a_run_config_is_read_and_changes_the_process_only_on_request(void) {
    char path[] = "strata-XXXXXX";
    const int file = mkstemp(path);
    dprintf(file, "parallel = 3\n[env]\nFOR_THE_GPU = 1\nSET_BY_THE_USER = 2\nSTRATA_SPEC = 4\n");
    close(file);
    setenv("SET_BY_THE_USER", "mine", 1);
    setenv("STRATA_PARALLEL", "5", 1);

    strata_config *config;
    const strata_variable **variables;
    OK(strata_config_load, path, &config);
    has_setting(config, "spec", "4", "config env");
    has_setting(config, "parallel", "5", "environment");
    OK(strata_config_ignore_environment, config);
    has_setting(config, "parallel", "3", "config");

    OK(strata_config_environment, config, &variables);
    SAME(variables[0]->name, "FOR_THE_GPU");
    SAME(variables[1]->value, "2");
    CHECK(!variables[3] && !getenv("FOR_THE_GPU"));
    OK(strata_config_apply_environment, config);
    SAME(getenv("FOR_THE_GPU"), "1");
    SAME(getenv("SET_BY_THE_USER"), "mine");
    CHECK(!getenv("STRATA_SPEC"));

    strata_free(variables);
    strata_config_free(config);
    unsetenv("STRATA_PARALLEL");
    unlink(path);
    FAILS(STRATA_BAD_CONFIG, path, strata_config_load, path, &config);
}

static void the_plan_is_what_the_engine_takes(void) {
    strata_config *config = new_config();
    strata_engine *engine;
    strata_plan *before, *after;
    OK(strata_config_plan, config, &before);
    OK(strata_engine_open, config, &engine);
    OK(strata_engine_plan, engine, &after);
    OK(strata_engine_health, engine);
    strata_engine_free(engine);
    strata_config_free(config);
    SAME(before->architecture, "qwen4exp");
    SAME(before->device, after->device);
    CHECK(before->context == 4096 && before->vocabulary == 320 && before->draft_head && before->experts > 0);
    CHECK(before->ram_bytes > 0 && before->ram_bytes == after->ram_bytes);
    CHECK(after->on_gpu ? after->vram_bytes > 0 && !after->fallback : after->fallback && *after->fallback);
    strata_free(before), strata_free(after);
}

typedef struct {
    pthread_t thread;
    uint64_t loaded, total;
    bool go_on;
} load;

static bool note_progress(void *data, uint64_t loaded, uint64_t total) {
    load *state = data;
    CHECK(pthread_equal(state->thread, pthread_self()) && state->loaded <= loaded && loaded <= total);
    state->loaded = loaded, state->total = total;
    return state->go_on;
}

static void a_load_reports_to_its_caller_and_can_be_cancelled(void) {
    strata_config *config = new_config();
    strata_engine *engine = NULL;
    load state = {.thread = pthread_self()};
    OK(strata_config_set_progress, config, note_progress, &state);
    FAILS(STRATA_CANCELLED, "cancelled", strata_engine_open, config, &engine);
    CHECK(!engine);
    state.loaded = 0, state.go_on = true;
    OK(strata_engine_open, config, &engine);
    CHECK(state.total > 0 && state.loaded == state.total);
    strata_engine_free(engine);
    strata_config_free(config);
}

static void count_timings(void *count, strata_log_level level, const char *message) {
    if (level == STRATA_LOG_INFO && strstr(message, "decode:")) __atomic_add_fetch((int *)count, 1, __ATOMIC_RELAXED);
}

static void each_engine_has_its_own_log(void) {
    strata_config *config = new_config();
    strata_engine *engines[2];
    int counts[2] = {0, 0};
    OK(strata_config_set, config, "decode_timing", "on");
    for (int index = 0; index < 2; ++index) {
        OK(strata_config_set_log, config, count_timings, &counts[index]);
        OK(strata_engine_open, config, &engines[index]);
    }
    strata_stream *first = submit(engines[0], STORY(8)), *second = submit(engines[1], STORY(8));
    CHECK(same_answer(finish(first), finish(second)));
    finish(submit(engines[1], STORY(2)));
    strata_engine_free(engines[0]), strata_engine_free(engines[1]), strata_config_free(config);
    CHECK(counts[0] == 1 && counts[1] == 2);
}

static void count_messages(void *count, strata_log_level level, const char *message) {
    if (level == STRATA_LOG_INFO && *message) __atomic_add_fetch((int *)count, 1, __ATOMIC_RELAXED);
}

static void the_self_check_needs_no_model(void) {
    strata_config *config;
    int comparisons = 0;
    OK(strata_config_new, &config);
    OK(strata_config_set_log, config, count_messages, &comparisons);
    OK(strata_config_self_check, config);
    CHECK(comparisons > 0);
    OK(strata_config_set, config, "backend", "cuda");
    OK(strata_config_set, config, "gpu", "255");
    FAILS(STRATA_BAD_CONFIG, "NVIDIA", strata_config_self_check, config);
    strata_config_free(config);
}

static void an_event_loop_misses_nothing(void) {
    strata_engine *engine = open_engine();
    strata_stream *blocker = submit(engine, STORY(4000)), *stream = submit(engine, STORY(24));
    struct pollfd news = {.events = POLLIN};
    const strata_event *event = NULL;
    int again;
    OK(strata_stream_descriptor, stream, &news.fd);
    OK(strata_stream_descriptor, stream, &again);
    CHECK(strata_stream_next(stream, 5, &event, &error) == STRATA_TIMEOUT && !event && !error);
    CHECK(again == news.fd && poll(&news, 1, 0) == 0);

    strata_stream_free(blocker);
    sum total = {0};
    do CHECK(poll(&news, 1, 600000) == 1);
    while (strata_stream_next(stream, 0, &event, &error) == STRATA_TIMEOUT || add(&total, event));
    CHECK(same_answer(total, finish(submit(engine, STORY(24)))));
    strata_stream_free(stream);
    strata_engine_free(engine);
}

static void *cancel_soon(void *stream) {
    usleep(20000);
    strata_stream_cancel(stream);
    return NULL;
}

static void cancelling_or_not_reading_one_request_leaves_another_unchanged(void) {
    strata_engine *engine = open_with("parallel", "3");
    const sum alone = finish(submit(engine, STORY(48)));
    strata_stream *doomed = submit(engine, STORY(4000)), *unread = submit(engine, STORY(48));
    strata_stream *kept = submit(engine, STORY(48));

    pthread_t canceller;
    const strata_event *event;
    pthread_create(&canceller, NULL, cancel_soon, doomed);
    do OK(strata_stream_next, doomed, -1, &event);
    while (!strata_event_done(event));
    pthread_join(canceller, NULL);
    CHECK(finish(doomed).reason == STRATA_FINISH_CANCELLED);
    CHECK(same_answer(finish(kept), alone) && same_answer(finish(unread), alone));
    strata_engine_free(engine);
}

typedef struct {
    pthread_t thread;
    const strata_engine *engine;
    sum answer;
} caller;

static void *ask(void *data) {
    caller *self = data;
    self->answer = finish(submit(self->engine, STORY(12)));
    return NULL;
}

static void any_thread_may_call_even_with_a_small_stack(void) {
    strata_engine *engine = open_with("parallel", "2");
    static caller callers[6];
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 512 << 10);
    for (int index = 0; index < 6; ++index) {
        callers[index].engine = engine;
        CHECK(pthread_create(&callers[index].thread, &small_stack, ask, &callers[index]) == 0);
    }
    for (int index = 0; index < 6; ++index) {
        pthread_join(callers[index].thread, NULL);
        CHECK(callers[index].answer.tokens == 12 && same_answer(callers[index].answer, callers[0].answer));
    }
    strata_engine_free(engine);
}

static void a_full_queue_is_a_status(void) {
    strata_engine *engine = open_with("max_queue", "1");
    strata_stream *active = submit(engine, STORY(4000)), *waiting = submit(engine, STORY(4000)), *refused;
    FAILS(STRATA_BUSY, "max_queue", strata_engine_submit_json, engine, STORY(1), &refused);
    strata_engine_free(engine), strata_stream_free(active), strata_stream_free(waiting);
}

static void a_stream_outlives_its_engine(void) {
    strata_engine *engine = open_engine();
    strata_stream *stream = submit(engine, STORY(16));
    strata_engine_free(engine);
    CHECK(finish(stream).tokens == 16);
}

int main(int argc, char **argv) {
    model = argv[argc - 1];
    struct sigaction before[NSIG] = {0}, after;
    cpu_set_t cpus_before, cpus_after;
    for (int number = 1; number < NSIG; ++number) sigaction(number, NULL, &before[number]);
    sched_getaffinity(0, sizeof cpus_before, &cpus_before);

    CHECK(strata_version() == STRATA_VERSION);
    a_run_config_is_read_and_changes_the_process_only_on_request();
    the_plan_is_what_the_engine_takes();
    a_load_reports_to_its_caller_and_can_be_cancelled();
    each_engine_has_its_own_log();
    the_self_check_needs_no_model();
    an_event_loop_misses_nothing();
    cancelling_or_not_reading_one_request_leaves_another_unchanged();
    any_thread_may_call_even_with_a_small_stack();
    a_full_queue_is_a_status();
    a_stream_outlives_its_engine();

    for (int number = 1; number < NSIG; ++number) {
        CHECK(sigaction(number, NULL, &after) != 0 || after.sa_handler == before[number].sa_handler);
    }
    sched_getaffinity(0, sizeof cpus_after, &cpus_after);
    CHECK(CPU_EQUAL(&cpus_before, &cpus_after));
}
