// What an app does besides answering: edit and retry, ask about the model, save a conversation, and embed.

#include <cmath>
#include <strata.hpp>

#include "check.h"

namespace {

void a_chat_is_edited_copied_and_stored() {
    strata::Request request;
    request.add_message("system", "Be brief").add_message("robot", "Beep").add_message("user", "Hi");
    request.with(strata_request_add_reasoning, "Hm").with(strata_request_add_tool_call, "1", "f", "{}");
    request.with(strata_request_add_tool_result, "1", "ok").with(strata_request_set_temperature, 0.7f);
    char *json;
    CHECK(request.message_count() == 5);
    FAILS(STRATA_INVALID_ARGUMENT, "messages[1]", strata_request_to_json, request.get(), &json);
    FAILS(STRATA_INVALID_ARGUMENT, "has 5 messages", strata_request_remove_message, request.get(), 5);

    strata::Request retry = request.remove_message(1).truncate_messages(9).clone();
    retry.truncate_messages(2).remove_message(0);
    CHECK(retry.to_json() == R"({"messages":[{"role":"user","content":"Hi"}],"temperature":0.7})");
    CHECK(request.message_count() == 4 && strata::Request::from_json(request.to_json()).to_json() == request.to_json());
}

void a_model_is_known_without_its_weights(strata::Config &config) {
    const strata::Model header(config);
    const auto info = header.describe();
    SAME(info->architecture, "qwen4exp");
    CHECK(info->chat && info->tools && info->thinking && info->thinking_switch && !info->images);
    CHECK(info->context == 4096 && info->temperature == 0.7f && info->top_p == 1 && info->embedding_dimensions == 0);
    CHECK(header.keys().at("tokenizer.chat_template") == info->chat_template);
    CHECK(std::stoi(header.keys().at("qwen4exp.block_count")) > 1);
    CHECK(header.detokenize(header.tokenize("<|im_end|>é")) == "<|im_end|>é");

    strata::Request request;
    request.add_message("user", "Hi");
    const strata::Model other = strata::Engine(config.set_chat_template("<{{ messages[0].content }}>")).model();
    SAME(other.render(request)->text, "<Hi>");
    CHECK(other.render(request)->token_count == other.tokenize("<Hi>").size() && !other.describe()->tools);
}

void a_conversation_outlasts_its_engine(const strata::Config &config) {
    const strata::Request story = strata::Request::from_json(STORY(2));
    const size_t tokens = strata::Engine(config).save_conversation(story, "story.kv");
    strata::Engine engine(config);
    FAILS(STRATA_BAD_FILE, "not a saved", strata_engine_restore_conversation, engine.get(), model, nullptr);
    CHECK(tokens > 1 && engine.restore_conversation("story.kv") == tokens);
    for (const strata::Event event : engine.submit(story)) {
        CHECK(!event.done() || event.done()->cached_tokens == tokens - 1);
    }
}

void texts_are_embedded(strata::Config &config) {
    const strata::Engine engine(config.set("pooling", "last"));
    const auto made = engine.embed({"a", "b", "a"}, 2);
    const float *values = made->values;
    CHECK(made->count == 3 && made->dimensions == 2 && made->prompt_tokens == 3);
    CHECK(values[0] == values[4] && values[0] != values[2] && std::abs(std::hypot(values[2], values[3]) - 1) < 1e-6);
    CHECK(engine.embed({"a"})->dimensions == engine.model().describe()->embedding_dimensions);
    const auto json = strata::make<char>(strata_engine_embed_json, engine.get(), R"({"input": [1, 2, 3]})");
    CHECK(strstr(json.get(), R"("total_tokens":3)"));
    const char *const lacking[] = {"a", nullptr};
    strata_embeddings *none;
    FAILS(STRATA_INVALID_ARGUMENT, "texts[1]", strata_engine_embed, engine.get(), lacking, 2, 0, true, &none);
}

} // namespace

int main(int argc, char **argv) {
    model = argv[argc - 1];
    strata::Config config;
    config.set("model", model).set("backend", "cpu").set("threads", "2").set("max_context", "4096");
    a_chat_is_edited_copied_and_stored();
    a_model_is_known_without_its_weights(config);
    a_conversation_outlasts_its_engine(config);
    texts_are_embedded(config);
}
