/* Asks a model one question and prints the answer as it comes.
 *
 *     cc hello.c $(pkg-config --cflags --libs strata) -o hello
 *     ./hello [MODEL.gguf [QUESTION]]        without a model, the installed one answers
 */

#include <stdio.h>
#include <strata.h>

int main(int argc, char **argv) {
    const char *question = argc > 2 ? argv[2] : "Why is the sky blue?";
    strata_error *error = NULL;
    strata_config *config = NULL;
    strata_engine *engine = NULL;
    strata_request *request = NULL;
    strata_stream *stream = NULL;
    const strata_event *event;

    if (strata_config_load(NULL, &config, &error)
        || (argc > 1 && strata_config_set(config, "model", argv[1], &error))
        || strata_config_apply_environment(config, &error)
        || strata_engine_open(config, &engine, &error)
        || strata_request_new(&request, &error)
        || strata_request_add_message(request, "user", question, &error)
        || strata_request_set_thinking(request, false, &error)
        || strata_request_set_max_tokens(request, 256, &error)
        || strata_engine_submit(engine, request, &stream, &error))
        goto done;

    while (!strata_stream_next(stream, -1, &event, &error) && strata_event_kind(event) != STRATA_EVENT_DONE) {
        if (strata_event_kind(event) == STRATA_EVENT_TEXT) fputs(strata_event_text(event, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');

done:
    if (error) fprintf(stderr, "%s\n", strata_error_message(error));
    const int failed = error != NULL;
    strata_stream_free(stream);
    strata_request_free(request);
    strata_engine_free(engine);
    strata_config_free(config);
    strata_error_free(error);
    return failed;
}
