// Every function, given null and out-of-range arguments.

#include <cmath>
#include <string>
#include <type_traits>
#include <utility>

#include "check.h"

namespace {

template <typename T> T unless(bool null, T argument) {
    if constexpr (std::is_pointer_v<T>) return null ? nullptr : argument;
    return argument;
}

template <typename Function, size_t... places, typename... Arguments>
void refuses_each(Function function, std::index_sequence<places...>, Arguments... arguments) {
    const bool is_pointer[] = {std::is_pointer_v<Arguments>...};
    for (size_t null = 0; null < sizeof...(places); ++null) {
        if (!is_pointer[null]) continue;
        const auto call = [&](int, strata_error **place) {
            return function(unless(places == null, arguments)..., place);
        };
        FAILS(STRATA_INVALID_ARGUMENT, "is null", call, 0);
        CHECK(call(0, nullptr) == STRATA_INVALID_ARGUMENT);
    }
}

/// Makes each pointer null in turn, with and without a place for the error. Those that may be null come as `nullptr`.
template <typename Function, typename... Arguments> void refuses_null(Function function, Arguments... arguments) {
    refuses_each(function, std::index_sequence_for<Arguments...>(), arguments...);
}

/// A failed call must leave its outputs alone, so they all get this one place, which is checked at the end.
uint64_t untouched = 77;

template <typename T> T *out() { return reinterpret_cast<T *>(&untouched); }

const uint32_t pair[] = {1, 2}, *const tokens = pair;

void null_arguments(strata_config *config, strata_engine *engine, strata_request *request, strata_stream *stream) {
    refuses_null(strata_config_new, out<strata_config *>());
    refuses_null(strata_config_load, nullptr, out<strata_config *>());
    refuses_null(strata_config_set, config, "spec", "1");
    refuses_null(strata_config_set_chat_template, config, nullptr);
    refuses_null(strata_config_ignore_environment, config);
    refuses_null(strata_config_set_log, config, nullptr, nullptr);
    refuses_null(strata_config_set_progress, config, nullptr, nullptr);
    refuses_null(strata_config_settings, config, out<const strata_setting **>());
    refuses_null(strata_config_environment, config, out<const strata_variable **>());
    refuses_null(strata_config_apply_environment, config);
    refuses_null(strata_config_devices, config, out<const strata_device **>());
    refuses_null(strata_config_plan, config, out<strata_plan *>());
    refuses_null(strata_config_self_check, config);

    refuses_null(strata_engine_open, config, out<strata_engine *>());
    refuses_null(strata_engine_scoped, engine, "a", out<strata_engine *>());
    refuses_null(strata_engine_submit, engine, request, out<strata_stream *>());
    refuses_null(strata_engine_submit_json, engine, STORY(1), out<strata_stream *>());
    refuses_null(strata_engine_plan, engine, out<strata_plan *>());
    refuses_null(strata_engine_statistics, engine, out<strata_statistics *>());
    refuses_null(strata_engine_health, engine);
    refuses_null(strata_engine_release_vram, engine);
    refuses_null(strata_engine_reclaim_vram, engine);
    refuses_null(strata_engine_tokenize, engine, "a", true, out<uint32_t *>(), out<size_t>());
    refuses_null(strata_engine_detokenize, engine, tokens, 2, true, out<char *>(), nullptr);
    refuses_null(strata_engine_token_bytes, engine, 1, out<const uint8_t *>(), out<size_t>());
    refuses_null(strata_engine_end_tokens, engine, out<const uint32_t *>(), out<size_t>());
    refuses_null(strata_engine_render, engine, request, out<strata_prompt *>());
    refuses_null(strata_engine_score, engine, tokens, 2, 1, out<strata_scores *>());
    refuses_null(strata_engine_logits, engine, tokens, 2, out<float *>());
    const char *const texts[] = {"a"};
    refuses_null(strata_engine_embed, engine, texts, 1, 0, true, out<strata_embeddings *>());
    refuses_null(strata_engine_embed_json, engine, "{}", out<char *>());
    refuses_null(strata_engine_save_conversation, engine, request, "saved", nullptr);
    refuses_null(strata_engine_restore_conversation, engine, "saved", nullptr);

    strata_model *header;
    OK(strata_engine_model, engine, &header);
    refuses_null(strata_engine_model, engine, out<strata_model *>());
    refuses_null(strata_model_open, config, out<strata_model *>());
    refuses_null(strata_model_describe, header, out<strata_model_info *>());
    refuses_null(strata_model_keys, header, out<const strata_key **>());
    refuses_null(strata_model_tokenize, header, "a", true, out<uint32_t *>(), out<size_t>());
    refuses_null(strata_model_detokenize, header, tokens, 2, true, out<char *>(), nullptr);
    refuses_null(strata_model_render, header, request, out<strata_prompt *>());
    strata_model_free(header), strata_model_free(nullptr);

    refuses_null(strata_request_clone, request, out<strata_request *>());
    refuses_null(strata_request_to_json, request, out<char *>());
    refuses_null(strata_request_message_count, request, out<size_t>());
    refuses_null(strata_request_remove_message, request, 0);
    refuses_null(strata_request_truncate_messages, request, 0);
    refuses_null(strata_request_new, out<strata_request *>());
    refuses_null(strata_request_from_json, STORY(1), out<strata_request *>());
    refuses_null(strata_request_add_message, request, "user", "Hi");
    const uint8_t pixel[] = {1, 2, 3}, *const rgb = pixel;
    refuses_null(strata_request_add_image, request, rgb, 3);
    refuses_null(strata_request_add_pixels, request, rgb, 1, 1, 3);
    refuses_null(strata_request_add_text, request, "a");
    refuses_null(strata_request_add_reasoning, request, "Hm");
    refuses_null(strata_request_add_tool_call, request, "1", "f", "{}");
    refuses_null(strata_request_add_tool_result, request, "1", "ok");
    refuses_null(strata_request_set_text, request, "a");
    refuses_null(strata_request_set_tokens, request, tokens, 2);
    refuses_null(strata_request_set_max_tokens, request, 1);
    refuses_null(strata_request_add_stop, request, "a");
    refuses_null(strata_request_set_temperature, request, 1.f);
    refuses_null(strata_request_set_top_k, request, 1);
    refuses_null(strata_request_set_top_p, request, 1.f);
    refuses_null(strata_request_set_min_p, request, 1.f);
    refuses_null(strata_request_set_penalties, request, 1.f, 0.f, 0.f);
    refuses_null(strata_request_add_logit_bias, request, 1, 1.f);
    refuses_null(strata_request_set_seed, request, 1);
    refuses_null(strata_request_set_logprobs, request, 1);
    refuses_null(strata_request_add_tool, request, "f", nullptr, nullptr);
    refuses_null(strata_request_set_tool_choice, request, STRATA_TOOLS_AUTO, nullptr);
    refuses_null(strata_request_set_json_schema, request, nullptr);
    refuses_null(strata_request_set_regex, request, nullptr);
    refuses_null(strata_request_set_thinking, request, true);
    refuses_null(strata_request_set_reasoning_effort, request, nullptr);
    refuses_null(strata_request_set_reasoning_budget, request, 1);
    refuses_null(strata_request_set_cache_salt, request, nullptr);

    refuses_null(strata_stream_next, stream, 0, out<const strata_event *>());
    refuses_null(strata_stream_collect_json, stream, out<char *>());
    refuses_null(strata_stream_descriptor, stream, out<int>());
}

void null_where_there_is_no_status() {
    size_t length = 9;
    CHECK(strata_error_status(nullptr) == STRATA_OK && !*strata_error_message(nullptr));
    CHECK(strata_event_kind(nullptr) == STRATA_EVENT_NONE && !*strata_event_text(nullptr, &length) && length == 0);
    CHECK(!strata_event_progress(nullptr) && !strata_event_tool_call(nullptr) && !strata_event_token(nullptr));
    CHECK(!strata_event_done(nullptr) && !strata_event_json(nullptr) && strata_version() > 0);
    strata_stream_cancel(nullptr);
    strata_free(nullptr), strata_error_free(nullptr), strata_config_free(nullptr);
    strata_engine_free(nullptr), strata_request_free(nullptr), strata_stream_free(nullptr);
}

#define INVALID(words, ...) FAILS(STRATA_INVALID_ARGUMENT, words, __VA_ARGS__)

void bad_arguments(strata_config *config, strata_engine *engine, strata_request *request) {
    const uint32_t unknown[] = {1, 320};
    const size_t negative = static_cast<size_t>(-1);
    FAILS(STRATA_BAD_CONFIG, "did you mean max_context", strata_config_set, config, "max_contxt", "1");
    FAILS(STRATA_BAD_CONFIG, "threads", strata_config_set, config, "threads", "-1");
    OK(strata_config_set, config, "model", "missing.gguf");
    FAILS(STRATA_BAD_FILE, "missing.gguf", strata_config_plan, config, out<strata_plan *>());
    FAILS(STRATA_BAD_FILE, "missing.gguf", strata_engine_open, config, out<strata_engine *>());

    INVALID("UTF-8", strata_request_add_message, request, "user", "caf\xE9");
    INVALID("limit", strata_request_set_text, request, std::string((64 << 20) + 1, 'a').c_str());
    INVALID("limit", strata_request_set_tokens, request, tokens, negative);
    INVALID("`parameters`", strata_request_add_tool, request, "f", nullptr, "{");
    INVALID("`arguments`", strata_request_add_tool_call, request, "1", "f", "a=1");
    INVALID("recursion", strata_request_set_json_schema, request, std::string(1 << 20, '[').c_str());
    INVALID("`choice`", strata_request_set_tool_choice, request, -1, nullptr);
    INVALID("`name`", strata_request_set_tool_choice, request, STRATA_TOOLS_AUTO, "f");
    INVALID("JSON", strata_request_from_json, "", out<strata_request *>());
    INVALID("messages", strata_engine_submit_json, engine, "{}", out<strata_stream *>());

    INVALID("320", strata_engine_detokenize, engine, unknown, 2, true, out<char *>(), out<size_t>());
    INVALID("320", strata_engine_token_bytes, engine, 320, out<const uint8_t *>(), out<size_t>());
    INVALID("320", strata_engine_logits, engine, unknown, 2, out<float *>());
    INVALID("320", strata_engine_score, engine, unknown, 2, 1, out<strata_scores *>());
    INVALID("empty", strata_engine_logits, engine, nullptr, 0, out<float *>());
    for (const size_t first : {size_t{0}, size_t{2}, negative}) {
        INVALID("`first`", strata_engine_score, engine, tokens, 2, first, out<strata_scores *>());
    }
}

/// A setter takes any value, and the submission checks it.
template <typename Setter, typename... Values>
void submits_as(strata_status status, const char *words, strata_engine *engine, Setter setter, Values... values) {
    strata_request *request;
    strata_stream *stream;
    OK(strata_request_new, &request);
    OK(strata_request_add_message, request, "user", "Hi");
    OK(strata_request_set_max_tokens, request, 2);
    OK(setter, request, values...);
    if (status == STRATA_OK) {
        const strata_event *event;
        OK(strata_engine_submit, engine, request, &stream);
        do OK(strata_stream_next, stream, INT32_MIN, &event);
        while (strata_event_kind(event) == STRATA_EVENT_PROGRESS);
        strata_stream_free(stream);
    } else {
        FAILS(status, words, strata_engine_submit, engine, request, out<strata_stream *>());
    }
    strata_request_free(request);
}

void bad_requests(strata_engine *engine) {
    const auto invalid = [&](const char *words, auto... rest) {
        submits_as(STRATA_INVALID_ARGUMENT, words, engine, rest...);
    };
    for (const float number : {-1.f, 1e9f, NAN, INFINITY}) {
        invalid("temperature", strata_request_set_temperature, number);
        invalid("top_p", strata_request_set_top_p, number);
        invalid("min_p", strata_request_set_min_p, number);
        invalid("repetition", strata_request_set_penalties, number, 0.f, 0.f);
    }
    invalid("presence", strata_request_set_penalties, 1.f, NAN, 0.f);
    invalid("frequency", strata_request_set_penalties, 1.f, 0.f, NAN);
    invalid("logit_bias", strata_request_add_logit_bias, 320u, 1.f);
    invalid("logit_bias", strata_request_add_logit_bias, 1u, NAN);
    invalid("logprobs", strata_request_set_logprobs, SIZE_MAX);
    invalid("messages[1]", strata_request_add_message, "robot", "Hi");
    invalid("tools[0]", strata_request_add_tool, "", nullptr, nullptr);
    invalid("no tools", strata_request_set_tool_choice, STRATA_TOOLS_REQUIRED, nullptr);
    invalid("cannot be enforced", strata_request_set_regex, "(");
    invalid("cannot be enforced", strata_request_set_json_schema, R"({"type": "nothing"})");
    invalid("limit", strata_request_add_stop, std::string(5000, 'a').c_str());
    invalid("empty", strata_request_set_text, "");
    submits_as(STRATA_CONTEXT_FULL, "max_context", engine, strata_request_set_text, std::string(5000, 'x').c_str());
    submits_as(STRATA_OK, "", engine, strata_request_set_max_tokens, SIZE_MAX);
    submits_as(STRATA_OK, "", engine, strata_request_set_top_k, SIZE_MAX);
    submits_as(STRATA_OK, "", engine, strata_request_set_reasoning_budget, SIZE_MAX);
    submits_as(STRATA_OK, "", engine, strata_request_set_seed, UINT64_MAX);
}

} // namespace

int main(int argc, char **argv) {
    model = argv[argc - 1];
    strata_config *config = new_config();
    strata_engine *engine = open_engine();
    strata_stream *stream = submit(engine, STORY(3));
    strata_request *request;
    OK(strata_request_from_json, STORY(3), &request);

    null_arguments(config, engine, request, stream);
    null_where_there_is_no_status();
    bad_arguments(config, engine, request);
    bad_requests(engine);

    // None of that has written an output, changed the request or taken an event.
    const sum before = finish(stream);
    OK(strata_engine_submit, engine, request, &stream);
    CHECK(untouched == 77 && before.tokens == 3 && same_answer(before, finish(stream)));
    strata_engine_free(engine), strata_request_free(request), strata_config_free(config);
}
