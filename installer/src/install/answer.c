// A client of the installed library. It is written in C so that every type and number comes from strata.h.

#include <dlfcn.h>
#include <stdio.h>
#include <strata.h>
#include <string.h>

// A function of the library that `library` was opened from, with the header's type.
#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

static void print_log(void *unused, strata_log_level level, const char *message) {
    (void)unused;
    if (level >= STRATA_LOG_INFO) fprintf(stderr, "%s%s\n", level == STRATA_LOG_WARNING ? "warning: " : "", message);
}

// Opens an engine from a run config, tells `progress` how far that is and then `loaded`, and prints the answer to one
// JSON request. Returns null, or else an error's message for the caller to keep.
char *setup_ask(void *library, const char *config_path, const char *request, strata_progress_callback progress,
                void (*loaded)(void *state), void *state, bool *is_user_error) {
    strata_config *config = NULL;
    strata_engine *engine = NULL;
    strata_stream *stream = NULL;
    strata_error *error = NULL;

    strata_status status = CALL(strata_config_load)(config_path, &config, &error);
    if (!status) status = CALL(strata_config_apply_environment)(config, &error);
    if (!status) status = CALL(strata_config_set_log)(config, print_log, NULL, &error);
    if (!status) status = CALL(strata_config_set_progress)(config, progress, state, &error);
    if (!status) status = CALL(strata_engine_open)(config, &engine, &error);
    if (!status) loaded(state);
    if (!status) status = CALL(strata_engine_submit_json)(engine, request, &stream, &error);

    const strata_event *event;
    while (!status && !(status = CALL(strata_stream_next)(stream, -1, &event, &error))) {
        strata_event_type kind = CALL(strata_event_kind)(event);
        if (kind == STRATA_EVENT_DONE) break;
        if (kind != STRATA_EVENT_TEXT && kind != STRATA_EVENT_REASONING) continue;
        FILE *out = kind == STRATA_EVENT_TEXT ? stdout : stderr;
        if (fputs(CALL(strata_event_text)(event, NULL), out) < 0 || fflush(out)) break;
    }
    *is_user_error = status >= STRATA_INVALID_ARGUMENT && status <= STRATA_CONTEXT_FULL;
    char *message = status ? strdup(CALL(strata_error_message)(error)) : NULL;

    CALL(strata_error_free)(error);
    CALL(strata_stream_free)(stream);
    CALL(strata_engine_free)(engine);
    CALL(strata_config_free)(config);
    return message;
}
