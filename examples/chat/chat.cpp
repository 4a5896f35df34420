// A chat in the terminal, in which the model can look at the clock. A line that starts with ! makes it look.
//
//     ./chat [MODEL.gguf]

#include <ctime>
#include <iostream>
#include <strata.hpp>

namespace {

constexpr const char *CLOCK = "current_time";
constexpr int MOST_CALLS = 4;

std::string current_time() {
    char text[64];
    const std::time_t now = std::time(nullptr);
    return {text, std::strftime(text, sizeof text, "%A %F %R", std::localtime(&now))};
}

struct Call {
    std::string id, name, arguments;
};

/// Prints the model's reply and adds it to the chat, with the results of its calls. Returns whether it made any.
bool reply(const strata::Engine &engine, strata::Request &chat) {
    std::string reasoning, text;
    std::vector<Call> calls;
    for (const strata::Event event : engine.submit(chat)) {
        if (event.kind() == STRATA_EVENT_REASONING) {
            reasoning += event.text();
        } else if (event.kind() == STRATA_EVENT_TEXT) {
            text += event.text();
            std::cout << event.text() << std::flush;
        } else if (const strata_tool_call *call = event.tool_call()) {
            calls.push_back({call->id, call->name, call->arguments});
        }
    }

    chat.add_message("assistant", text).with(strata_request_add_reasoning, reasoning.c_str());
    for (const auto &[id, name, arguments] : calls) {
        chat.with(strata_request_add_tool_call, id.c_str(), name.c_str(), arguments.c_str());
    }
    for (const auto &[id, name, arguments] : calls) {
        const std::string result = name == CLOCK ? current_time() : "There is no such tool.";
        std::cout << '[' << name << ' ' << arguments << " -> " << result << "]\n";
        chat.with(strata_request_add_tool_result, id.c_str(), result.c_str());
    }
    return !calls.empty();
}

} // namespace

int main(int argc, char **argv) try {
    strata::Config config = strata::Config::load();
    if (argc > 1) config.set("model", argv[1]);
#ifdef KERNEL_DIR
    config.set("kernel_dir", KERNEL_DIR);
#endif
    strata::call(strata_config_apply_environment, config.get());
    const strata::Engine engine(config);
    std::cerr << engine.plan()->model << " on " << engine.plan()->device << '\n';

    // The whole chat is submitted each time. The engine reads only what is new.
    strata::Request chat;
    chat.with(strata_request_add_tool, CLOCK, "The local date and time.", nullptr);
    for (std::string line; std::cerr << "> ", std::getline(std::cin, line);) {
        const bool must_look = line[0] == '!';
        chat.add_message("user", line.substr(must_look));
        if (must_look) chat.with(strata_request_set_tool_choice, STRATA_TOOLS_REQUIRED, CLOCK);
        for (int round = 0; round < MOST_CALLS && reply(engine, chat); ++round) {
            chat.with(strata_request_set_tool_choice, STRATA_TOOLS_AUTO, nullptr);
        }
        std::cout << '\n';
    }
} catch (const strata::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
