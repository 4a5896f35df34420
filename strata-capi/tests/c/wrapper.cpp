// strata.hpp.

#include <strata.hpp>

#include "check.h"

using namespace std::chrono_literals;

int main(int argc, char **argv) {
    strata::Config config;
    config.set("model", argv[argc - 1]).set("threads", "2").set("max_context", "4096").set("parallel", "1");
    CHECK(config.plan()->context == 4096);
    try {
        config.set("treads", "2");
        CHECK(!"an exception");
    } catch (const strata::Error &failure) {
        CHECK(failure.status() == STRATA_BAD_CONFIG && strstr(failure.what(), "threads"));
    }

    std::optional<strata::Engine> engine(config);
    CHECK(engine->detokenize(engine->tokenize("<|im_end|>é")) == "<|im_end|>é");
    CHECK(engine->tokenize("<|im_end|>", true).size() == 1 && engine->detokenize({}).empty());

    strata::Request request;
    request.add_message("user", "Hi").with(strata_request_set_regex, "one two").with(strata_request_set_logprobs, 0);
    strata::Stream blocker = engine->submit(strata::Request::from_json(STORY(4000)));
    strata::Stream stream = engine->scoped("ann").submit(request);
    CHECK(!stream.next(1ms) && engine->statistics()->queued > 0 && engine->plan()->parallel == 1);
    blocker.cancel();
    engine.reset();

    std::string answer;
    size_t tokens = 0, ends = 0;
    for (const strata::Event event : strata::Stream(std::move(stream))) {
        answer += event.text();
        tokens += event.token() != nullptr;
        ends += event.done() && event.done()->completion_tokens == tokens;
    }
    CHECK(answer == "one two" && ends == 1);
}
