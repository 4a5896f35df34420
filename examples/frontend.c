/* A frontend that ships Strata's release archive as it is, and opens it at run time. It shows what the model will
 * take, reports the load, and reads the answer from an event loop.
 *
 *     cc frontend.c -I FOLDER/include -ldl -o frontend
 *     ./frontend FOLDER MODEL.gguf [QUESTION]        FOLDER is the unpacked archive
 */

#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <strata.h>

#define FUNCTIONS(X)                                                                                              \
    X(version) X(free) X(error_message) X(error_free) X(config_new) X(config_set) X(config_set_log)               \
    X(config_set_progress) X(config_plan) X(config_free) X(engine_open) X(engine_submit) X(engine_free)           \
    X(request_new) X(request_add_message) X(request_set_max_tokens) X(request_free) X(stream_descriptor)          \
    X(stream_next) X(stream_free) X(event_kind) X(event_text) X(event_done)

/* strata.config_new is strata_config_new, and so on, with the types that the header gives them. */
static struct {
#define DECLARE(name) __typeof__(strata_##name) *name;
    FUNCTIONS(DECLARE)
} strata;

/* Returns why the library cannot be used, or null. It finds its GPU kernels by itself. */
static const char *open_library(const char *folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/lib/libstrata.so.%d", folder, STRATA_VERSION_MAJOR);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
#define FIND(name) if (!(*(void **)&strata.name = dlsym(library, "strata_" #name))) return dlerror();
    FUNCTIONS(FIND)
    return strata.version() < STRATA_VERSION ? "this Strata is older than the program" : NULL;
}

static void show_message(void *output, strata_log_level level, const char *message) {
    if (level >= STRATA_LOG_INFO) fprintf(output, "%s\n", message);
}

static bool show_load(void *output, uint64_t loaded, uint64_t total) {
    fprintf(output, "\rloading %3.0f%%%s", 100.0 * (double)loaded / (double)total, loaded == total ? "\n" : "");
    return true; /* A Cancel button would return false. */
}

/* Prints the events that are waiting, and returns whether more will come. */
static bool show_events(strata_stream *stream, strata_error **error) {
    const strata_event *event;
    while (strata.stream_next(stream, 0, &event, error) == STRATA_OK) {
        const strata_done *done = strata.event_done(event);
        if (done) {
            printf("\n[%zu tokens in %.1f s]\n", done->completion_tokens, done->decode_seconds);
            return false;
        }
        if (strata.event_kind(event) == STRATA_EVENT_TEXT) fputs(strata.event_text(event, NULL), stdout);
    }
    fflush(stdout);
    return !*error;
}

int main(int argc, char **argv) {
    const char *problem = argc < 3 ? "usage: frontend FOLDER MODEL.gguf [QUESTION]" : open_library(argv[1]);
    if (problem) {
        fprintf(stderr, "%s\n", problem);
        return 1;
    }

    strata_error *error = NULL;
    strata_config *config = NULL;
    strata_plan *plan = NULL;
    strata_engine *engine = NULL;
    strata_request *request = NULL;
    strata_stream *stream = NULL;
    struct pollfd news = {.events = POLLIN};

    if (strata.config_new(&config, &error)
        || strata.config_set(config, "model", argv[2], &error)
        || strata.config_plan(config, &plan, &error))
        goto done;
    fprintf(stderr, "%s needs %.2f GB of RAM and %.2f GB of VRAM\n", plan->model, (double)plan->ram_bytes / 1e9,
            (double)plan->vram_bytes / 1e9);

    if (strata.config_set_log(config, show_message, stderr, &error)
        || strata.config_set_progress(config, show_load, stderr, &error)
        || strata.engine_open(config, &engine, &error)
        || strata.request_new(&request, &error)
        || strata.request_add_message(request, "user", argc > 3 ? argv[3] : "Why is the sky blue?", &error)
        || strata.request_set_max_tokens(request, 1024, &error)
        || strata.engine_submit(engine, request, &stream, &error)
        || strata.stream_descriptor(stream, &news.fd, &error))
        goto done;

    /* A real frontend would wait for its window's events here too. */
    do poll(&news, 1, -1);
    while (show_events(stream, &error));

done:
    if (error) fprintf(stderr, "%s\n", strata.error_message(error));
    const int failed = error != NULL;
    strata.stream_free(stream);
    strata.request_free(request);
    strata.engine_free(engine);
    strata.free(plan);
    strata.config_free(config);
    strata.error_free(error);
    return failed;
}
