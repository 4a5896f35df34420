/* What the test programs share. Each takes a model as its argument, and passes by printing nothing. */

#include <stdio.h>
#include <stdlib.h>
#include <strata.h>
#include <string.h>

static strata_error *error;
static const char *model;

static inline void check(bool holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s does not hold. Last error: %s\n", file, line, what, strata_error_message(error));
    abort();
}

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define SAME(text, expected) CHECK(strcmp(text, expected) == 0)

/* OK(strata_f, a, b) calls strata_f(a, b, &error). */
#define OK(function, ...) CHECK(function(__VA_ARGS__, &error) == STRATA_OK && !error)

/* The same for a call that fails with this status, and a message that holds `words`. */
#define FAILS(status, words, function, ...)                                                         \
    do {                                                                                            \
        CHECK(function(__VA_ARGS__, &error) == status && strata_error_status(error) == status);     \
        CHECK(strstr(strata_error_message(error), words) != NULL);                                  \
        strata_error_free(error);                                                                   \
        error = NULL;                                                                               \
    } while (0)

static inline strata_config *new_config(void) {
    strata_config *config;
    OK(strata_config_new, &config);
    OK(strata_config_set, config, "model", model);
    OK(strata_config_set, config, "threads", "2");
    OK(strata_config_set, config, "max_context", "4096");
    OK(strata_config_set, config, "parallel", "1");
    OK(strata_config_set, config, "reproducible", "true");
    return config;
}

/* An engine with one more setting. */
static inline strata_engine *open_with(const char *key, const char *value) {
    strata_config *config = new_config();
    strata_engine *engine;
    OK(strata_config_set, config, key, value);
    OK(strata_engine_open, config, &engine);
    strata_config_free(config);
    return engine;
}

static inline strata_engine *open_engine(void) { return open_with("parallel", "1"); }

static inline strata_stream *submit(const strata_engine *engine, const char *json) {
    strata_stream *stream;
    OK(strata_engine_submit_json, engine, json, &stream);
    return stream;
}

/* Text from a model with random weights may hold NUL. */
typedef struct {
    char bytes[16384];
    size_t length;
} text;

/* What a stream's events add up to. */
typedef struct {
    text reasoning, answer;
    size_t read, tokens;
    strata_finish_reason reason;
} sum;

static inline void append(text *whole, const strata_event *event) {
    size_t length;
    const char *part = strata_event_text(event, &length);
    CHECK(length > 0 && part[length] == 0 && whole->length + length < sizeof whole->bytes);
    memcpy(whole->bytes + whole->length, part, length + 1);
    whole->length += length;
}

/* Returns whether more events follow. */
static inline bool add(sum *total, const strata_event *event) {
    const strata_progress *progress = strata_event_progress(event);
    const strata_done *done = strata_event_done(event);
    if (strata_event_kind(event) == STRATA_EVENT_TEXT) append(&total->answer, event);
    if (strata_event_kind(event) == STRATA_EVENT_REASONING) append(&total->reasoning, event);
    if (progress) {
        CHECK(total->read <= progress->read && progress->read <= progress->total);
        total->read = progress->read;
    }
    if (done) {
        CHECK(done->reason == STRATA_FINISH_CANCELLED || done->prompt_tokens == total->read);
        total->tokens = done->completion_tokens;
        total->reason = done->reason;
    }
    return !done;
}

/* Reads a stream to its end, and frees it. */
static inline sum finish(strata_stream *stream) {
    sum total;
    const strata_event *event;
    memset(&total, 0, sizeof total);
    do OK(strata_stream_next, stream, -1, &event);
    while (add(&total, event));
    strata_stream_free(stream);
    return total;
}

static inline bool same_answer(sum one, sum other) {
    return one.tokens == other.tokens && one.answer.length == other.answer.length
        && memcmp(one.answer.bytes, other.answer.bytes, one.answer.length) == 0;
}

/* A request for exactly this many tokens. */
#define STORY(tokens) \
    "{\"prompt\": \"Once upon a time\", \"seed\": 1, \"ignore_eos\": true, \"max_tokens\": " #tokens "}"
