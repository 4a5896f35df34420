/* Strata and llama.cpp in one process, at work at the same time on the same file, pick the same next token. */

#include <llama.h>

#include "check.h"

#define PROMPT "One, two, three, four, five,"

int main(int argc, char **argv) {
    model = argv[argc - 1];
    llama_backend_init();
    struct llama_model *weights = llama_model_load_from_file(model, llama_model_default_params());
    strata_engine *engine = open_engine();
    struct llama_context *context = llama_init_from_model(weights, llama_context_default_params());
    struct llama_sampler *greedy = llama_sampler_init_greedy();

    uint32_t *tokens;
    size_t count;
    char *word;
    OK(strata_engine_tokenize, engine, PROMPT, false, &tokens, &count);
    strata_stream *stream = submit(engine, "{\"prompt\": \"" PROMPT "\", \"temperature\": 0, \"max_tokens\": 1}");
    CHECK(llama_decode(context, llama_batch_get_one((llama_token *)tokens, (int32_t)count)) == 0);
    const uint32_t theirs = (uint32_t)llama_sampler_sample(greedy, context, -1);
    OK(strata_engine_detokenize, engine, &theirs, 1, false, &word, NULL);
    const sum ours = finish(stream);
    SAME(word, " six");
    SAME(ours.answer.bytes, word);

    strata_free(tokens), strata_free(word), strata_engine_free(engine);
    llama_sampler_free(greedy), llama_free(context), llama_model_free(weights), llama_backend_free();
}
