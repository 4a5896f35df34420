// Strata for C++17: handles that free themselves, failures as exceptions, and events by range-for.
// strata.h states the rules. A call without a method here takes a handle's get(), through strata::call.

#ifndef STRATA_HPP
#define STRATA_HPP

#include <chrono>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "strata.h"

namespace strata {

class Error : public std::runtime_error {
public:
    explicit Error(const strata_error *error)
        : std::runtime_error(strata_error_message(error)), status_(strata_error_status(error)) {}

    strata_status status() const noexcept { return status_; }

private:
    strata_status status_;
};

template <auto release> struct Deleter {
    template <typename T> void operator()(T *pointer) const noexcept { release(pointer); }
};

template <typename T, auto release = strata_free> using Owned = std::unique_ptr<T, Deleter<release>>;

/// Calls a function of strata.h with all its arguments but the error, and throws on a failure.
template <typename Function, typename... Arguments> strata_status call(Function function, Arguments... arguments) {
    strata_error *error = nullptr;
    const strata_status status = function(arguments..., &error);
    if (const Owned<strata_error, strata_error_free> failure{error}) throw Error(error);
    return status;
}

/// The same for a function whose last output is to be owned.
template <typename T, auto release = strata_free, typename Function, typename... Arguments>
Owned<T, release> make(Function function, Arguments... arguments) {
    T *made = nullptr;
    call(function, arguments..., &made);
    return Owned<T, release>(made);
}

template <typename T, auto release> class Handle {
public:
    T *get() noexcept { return handle_.get(); }
    const T *get() const noexcept { return handle_.get(); }

protected:
    template <typename Function, typename... Arguments>
    explicit Handle(Function *function, Arguments... arguments) : handle_(make<T, release>(function, arguments...)) {}

private:
    Owned<T, release> handle_;
};

class Config : public Handle<strata_config, strata_config_free> {
public:
    Config() : Handle(strata_config_new) {}

    /// Reads a run config: without a path, the installed one.
    static Config load(const char *path = nullptr) { return Config(path); }

    Config &set(const std::string &key, const std::string &value) {
        call(strata_config_set, get(), key.c_str(), value.c_str());
        return *this;
    }

    Config &set_chat_template(const std::string &source) {
        call(strata_config_set_chat_template, get(), source.c_str());
        return *this;
    }

    Owned<strata_plan> plan() const { return make<strata_plan>(strata_config_plan, get()); }

private:
    explicit Config(const char *path) : Handle(strata_config_load, path) {}
};

class Request : public Handle<strata_request, strata_request_free> {
public:
    Request() : Handle(strata_request_new) {}

    static Request from_json(const std::string &json) { return Request(json); }

    /// Applies any setter of strata.h: `request.with(strata_request_set_seed, 7)`.
    template <typename Setter, typename... Values> Request &with(Setter setter, Values... values) {
        call(setter, get(), values...);
        return *this;
    }

    Request &add_message(const std::string &role, const std::string &content) {
        return with(strata_request_add_message, role.c_str(), content.c_str());
    }

    Request &remove_message(size_t index) { return with(strata_request_remove_message, index); }
    Request &truncate_messages(size_t count) { return with(strata_request_truncate_messages, count); }

    size_t message_count() const {
        size_t count = 0;
        call(strata_request_message_count, get(), &count);
        return count;
    }

    Request clone() const { return Request(get()); }
    std::string to_json() const { return make<char>(strata_request_to_json, get()).get(); }

private:
    explicit Request(const std::string &json) : Handle(strata_request_from_json, json.c_str()) {}
    explicit Request(const strata_request *original) : Handle(strata_request_clone, original) {}
};

namespace detail {

template <typename Function, typename Owner>
std::vector<uint32_t> tokenize(Function function, const Owner *owner, const std::string &text, bool special) {
    uint32_t *tokens = nullptr;
    size_t count = 0;
    call(function, owner, text.c_str(), special, &tokens, &count);
    const Owned<uint32_t> result(tokens);
    return std::vector<uint32_t>(tokens, tokens + count);
}

template <typename Function, typename Owner>
std::string detokenize(Function function, const Owner *owner, const std::vector<uint32_t> &tokens, bool special) {
    char *text = nullptr;
    size_t length = 0;
    call(function, owner, tokens.data(), tokens.size(), special, &text, &length);
    const Owned<char> result(text);
    return std::string(text, length);
}

} // namespace detail

/// A model without its weights.
class Model : public Handle<strata_model, strata_model_free> {
public:
    explicit Model(const Config &config) : Handle(strata_model_open, config.get()) {}

    Owned<strata_model_info> describe() const { return make<strata_model_info>(strata_model_describe, get()); }

    std::map<std::string, std::string> keys() const {
        const auto list = make<const strata_key *>(strata_model_keys, get());
        std::map<std::string, std::string> values;
        for (const strata_key **key = list.get(); *key; ++key) values.emplace((*key)->name, (*key)->value);
        return values;
    }

    Owned<strata_prompt> render(const Request &request) const {
        return make<strata_prompt>(strata_model_render, get(), request.get());
    }

    std::vector<uint32_t> tokenize(const std::string &text, bool special = false) const {
        return detail::tokenize(strata_model_tokenize, get(), text, special);
    }

    std::string detokenize(const std::vector<uint32_t> &tokens, bool special = false) const {
        return detail::detokenize(strata_model_detokenize, get(), tokens, special);
    }

private:
    friend class Engine;
    explicit Model(const strata_engine *engine) : Handle(strata_engine_model, engine) {}
};

/// A view that lasts until its stream gives another event.
class Event {
public:
    explicit Event(const strata_event *event) noexcept : event_(event) {}

    const strata_event *get() const noexcept { return event_; }
    strata_event_type kind() const noexcept { return strata_event_kind(event_); }

    std::string_view text() const noexcept {
        size_t length = 0;
        const char *text = strata_event_text(event_, &length);
        return {text, length};
    }

    // Each is null for an event of another kind.
    const strata_progress *progress() const noexcept { return strata_event_progress(event_); }
    const strata_tool_call *tool_call() const noexcept { return strata_event_tool_call(event_); }
    const strata_token *token() const noexcept { return strata_event_token(event_); }
    const strata_done *done() const noexcept { return strata_event_done(event_); }

private:
    const strata_event *event_;
};

/// `for (strata::Event event : stream)` waits for each event, up to and with STRATA_EVENT_DONE.
class Stream : public Handle<strata_stream, strata_stream_free> {
public:
    struct End {};

    class Iterator {
    public:
        explicit Iterator(Stream &stream) : stream_(&stream), event_(stream.next()) {}

        Event operator*() const { return *event_; }
        bool operator!=(End) const noexcept { return event_.has_value(); }

        Iterator &operator++() {
            event_ = event_->done() ? std::nullopt : std::optional(stream_->next());
            return *this;
        }

    private:
        Stream *stream_;
        std::optional<Event> event_;
    };

    Iterator begin() { return Iterator(*this); }
    End end() const noexcept { return {}; }

    Event next() { return *next(std::chrono::milliseconds(-1)); }

    /// Gives nothing if no event comes in time.
    std::optional<Event> next(std::chrono::milliseconds timeout) {
        const int longest = std::numeric_limits<int>::max();
        const int milliseconds = timeout.count() < longest ? static_cast<int>(timeout.count()) : longest;
        const strata_event *event = nullptr;
        if (call(strata_stream_next, get(), milliseconds, &event) == STRATA_TIMEOUT) return std::nullopt;
        return Event(event);
    }

    void cancel() noexcept { strata_stream_cancel(get()); }

private:
    friend class Engine;
    Stream(const strata_engine *engine, const Request &request) : Handle(strata_engine_submit, engine, request.get()) {}
};

class Engine : public Handle<strata_engine, strata_engine_free> {
public:
    explicit Engine(const Config &config) : Handle(strata_engine_open, config.get()) {}

    /// A handle to the same model, whose cached prefixes are kept apart from those of other names.
    Engine scoped(const std::string &name) const { return Engine(get(), name.c_str()); }

    Stream submit(const Request &request) const { return Stream(get(), request); }

    Owned<strata_plan> plan() const { return make<strata_plan>(strata_engine_plan, get()); }
    Owned<strata_statistics> statistics() const { return make<strata_statistics>(strata_engine_statistics, get()); }

    std::vector<uint32_t> tokenize(const std::string &text, bool special = false) const {
        return detail::tokenize(strata_engine_tokenize, get(), text, special);
    }

    std::string detokenize(const std::vector<uint32_t> &tokens, bool special = false) const {
        return detail::detokenize(strata_engine_detokenize, get(), tokens, special);
    }

    Model model() const { return Model(get()); }

    Owned<strata_embeddings> embed(const std::vector<std::string> &texts, size_t dimensions = 0,
                                   bool normalize = true) const {
        std::vector<const char *> list;
        for (const std::string &text : texts) list.push_back(text.c_str());
        return make<strata_embeddings>(strata_engine_embed, get(), list.data(), list.size(), dimensions, normalize);
    }

    /// This and the next give the number of the conversation's tokens.
    size_t save_conversation(const Request &request, const std::string &path) const {
        size_t count = 0;
        call(strata_engine_save_conversation, get(), request.get(), path.c_str(), &count);
        return count;
    }

    size_t restore_conversation(const std::string &path) const {
        size_t count = 0;
        call(strata_engine_restore_conversation, get(), path.c_str(), &count);
        return count;
    }

private:
    Engine(const strata_engine *engine, const char *name) : Handle(strata_engine_scoped, engine, name) {}
};

} // namespace strata

#endif
