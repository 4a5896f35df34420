/* A program as it was written against the first release. It must compile and run unchanged, with the header beside it
 * and with the present one. Arguments: a model and an OpenAI-style request. */

#include <stdio.h>
#include <strata.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    const char *path = argv[1], *request_json = argv[2];
    strata_error *error = NULL;
    strata_config *config = NULL;
    strata_engine *engine = NULL;
    strata_stream *stream = NULL;
    const strata_event *event;

    if (strata_config_new(&config, &error)
        || strata_config_set(config, "model", path, &error)
        || strata_engine_open(config, &engine, &error)
        || strata_engine_submit_json(engine, request_json, &stream, &error))
        goto done;
    while (!strata_stream_next(stream, -1, &event, &error) && strata_event_kind(event) != STRATA_EVENT_DONE)
        if (strata_event_kind(event) == STRATA_EVENT_TEXT) fputs(strata_event_text(event, NULL), stdout);
    if (!error && strata_event_done(event)->reason == STRATA_FINISH_STOP)
        printf(" [%zu prompt tokens]", strata_event_done(event)->prompt_tokens);

done:
    if (error) fprintf(stderr, "%s\n", strata_error_message(error));
    const int status = strata_error_status(error);
    strata_stream_free(stream);
    strata_engine_free(engine);
    strata_config_free(config);
    strata_error_free(error);
    return status;
}
