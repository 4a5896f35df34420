/**
 * Strata: large mixture-of-experts models on one GPU plus RAM. Valid as C99 and as C++17.
 *
 * Linking   `pkg-config --cflags --libs strata`, or `find_package(Strata)` and the target `Strata::strata`.
 *
 * Calls     Arguments go handle, inputs, outputs, error. A call that can fail returns a status, and writes its outputs
 *           only with STRATA_OK. On a failure it stores a new strata_error in `*error`, unless `error` is null.
 *           Any other null pointer is STRATA_INVALID_ARGUMENT, except where a comment allows it.
 *           Strings are UTF-8 and end in NUL. Inputs are copied, so they need only outlive the call.
 *           A list is an array of pointers that ends with null.
 *
 * Owning    Each handle has its own free function. Handles may be freed in any order, and freeing null does nothing.
 *           Any other result that is not `const` is yours: one strata_free releases it with all that it points to.
 *           A `const` result is borrowed from its handle.
 *
 * Threads   Any thread may call, and a process may have several engines. Calls that take a `const` handle may run at
 *           the same time. Other calls need that handle to themselves, but for strata_stream_cancel.
 *           Callbacks must return, and must not call the engine or the config that they belong to.
 *
 * Faults    The library does not abort, exit, print or install signal handlers. A bug or a failed GPU becomes a status.
 *
 * Versions  Only the library allocates its structs, and later versions append fields: never copy one or index an array
 *           of them. Enums gain values, so skip the event kinds that you do not know. Nothing else changes within
 *           one soname.
 *
 * cbindgen writes this file from strata-capi. Do not edit it.
 */

#ifndef STRATA_H
#define STRATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/// The version of this header.
#define STRATA_VERSION_MAJOR 0

#define STRATA_VERSION_MINOR 1

#define STRATA_VERSION_PATCH 0

/// The same as one number that rises with each release.
#define STRATA_VERSION (((STRATA_VERSION_MAJOR * 1000000) + (STRATA_VERSION_MINOR * 1000)) + STRATA_VERSION_PATCH)

/// How a call went.
typedef enum {
    STRATA_OK = 0,
    /// No event came in time. This is no failure, and makes no strata_error.
    STRATA_TIMEOUT = 1,
    /// An argument or a request is null, malformed or past a limit.
    STRATA_INVALID_ARGUMENT = 2,
    /// A setting is wrong, or demands something that this machine lacks.
    STRATA_BAD_CONFIG = 3,
    /// A file is missing, unreadable, damaged or of a kind that Strata does not support.
    STRATA_BAD_FILE = 4,
    /// The prompt does not fit in the context.
    STRATA_CONTEXT_FULL = 5,
    /// RAM or VRAM ran out.
    STRATA_OUT_OF_MEMORY = 6,
    /// The GPU or its driver failed. Free the engine; a new one may work.
    STRATA_DEVICE_FAILED = 7,
    /// The model computed a value that is not finite, or failed the self-check.
    STRATA_NUMERIC_FAULT = 8,
    /// Other requests fill the queue, or the RAM that the setting "request_memory_mib" allows them.
    STRATA_BUSY = 9,
    /// The progress callback cancelled the load.
    STRATA_CANCELLED = 10,
    /// A bug in Strata, or a failure of the operating system.
    STRATA_INTERNAL_ERROR = 11,
} strata_status;

/// How much a message matters.
typedef enum {
    STRATA_LOG_DEBUG = 0,
    STRATA_LOG_INFO = 1,
    /// Something that the user can act on.
    STRATA_LOG_WARNING = 2,
} strata_log_level;

/// What an event is.
typedef enum {
    /// The kind of a null event.
    STRATA_EVENT_NONE = 0,
    /// Prefill has advanced through the prompt.
    STRATA_EVENT_PROGRESS = 1,
    /// More of the model's reasoning.
    STRATA_EVENT_REASONING = 2,
    /// More of the answer.
    STRATA_EVENT_TEXT = 3,
    /// A complete call of a tool.
    STRATA_EVENT_TOOL_CALL = 4,
    /// A token, ahead of any text that it completes. Only requests for log-probabilities get these.
    STRATA_EVENT_TOKEN = 5,
    /// The last event.
    STRATA_EVENT_DONE = 6,
} strata_event_type;

/// Why an answer ended.
typedef enum {
    /// The model ended it, or it reached a stop string.
    STRATA_FINISH_STOP = 0,
    /// It reached its limit of tokens or the end of the context.
    STRATA_FINISH_LENGTH = 1,
    /// The model called tools and waits for their results.
    STRATA_FINISH_TOOL_CALLS = 2,
    STRATA_FINISH_CANCELLED = 3,
} strata_finish_reason;

/// Whether the model must call a tool.
typedef enum {
    /// The model decides.
    STRATA_TOOLS_AUTO = 0,
    /// It is not told of the tools.
    STRATA_TOOLS_NONE = 1,
    /// Its reply is one or more calls that fit their schemas.
    STRATA_TOOLS_REQUIRED = 2,
} strata_tool_choice;

/// What an engine opens with. The engine keeps a copy, so a config may be changed or freed afterwards.
typedef struct strata_config strata_config;

/// A loaded model that answers requests, several at once if the setting "parallel" allows.
typedef struct strata_engine strata_engine;

/// A failure, with a message for people.
typedef struct strata_error strata_error;

/// One step of an answer, borrowed from its stream.
typedef struct strata_event strata_event;

/// A model without its weights: its tokenizer, its chat template and the keys of its file.
typedef struct strata_model strata_model;

/// A prompt and how to answer it. It belongs to no engine, and can be changed and submitted again and again.
/// Sampling options that are not set are those that the model's file suggests. Ranges are checked on submission.
typedef struct strata_request strata_request;

/// The events of one request. They wait until they are read, so a slow reader holds up no other request.
typedef struct strata_stream strata_stream;

/// Takes one message, without a line end. It runs on any thread, and on several at once.
typedef void (*strata_log_callback)(void *user_data, strata_log_level level, const char *message);

/// Is told the bytes loaded and in all, on the thread that opens the engine and at most 20 times a second.
/// Returning false cancels the load.
typedef bool (*strata_progress_callback)(void *user_data, uint64_t loaded, uint64_t total);

/// A setting and its value.
typedef struct {
    const char *key;
    /// Its name in the environment.
    const char *variable;
    const char *value;
    /// "default", "architecture", "config", "config env", "environment" or "set".
    const char *source;
    /// What a change can do to the model's output: "same", "rounding" or "lossy".
    const char *effect;
    const char *help;
} strata_setting;

/// A variable for the environment.
typedef struct {
    const char *name;
    const char *value;
} strata_variable;

/// A GPU of this machine.
typedef struct {
    /// The values of the settings "backend" and "gpu" that choose it.
    const char *backend;
    size_t index;
    const char *name;
    /// Such as "sm_89" or "gfx1201".
    const char *architecture;
    uint64_t vram_bytes;
    /// Whether that memory is the host's RAM.
    bool integrated;
    /// Whether it is the one that the config would try.
    bool selected;
} strata_device;

/// A model on this machine: what it is, what computes it and how much memory it takes.
typedef struct {
    const char *model;
    /// Such as "qwen4exp".
    const char *architecture;
    size_t vocabulary;
    /// Positions in a conversation, and those that the model was trained for.
    size_t context;
    size_t trained_context;
    /// Requests that are answered at once.
    size_t parallel;
    bool draft_head;
    bool on_gpu;
    /// For people: "CPU (AVX2, 8 threads)".
    const char *device;
    /// Why the CPU computes although the settings allowed a GPU; otherwise null.
    const char *fallback;
    /// The most that the engine takes, with every context and every cache full.
    uint64_t ram_bytes;
    uint64_t vram_bytes;
    /// The model's routed experts over all layers, and how many of them fit in VRAM.
    size_t experts;
    size_t experts_in_vram;
    /// The parts of ram_bytes that hold routed experts; checkpoints and parked conversations; and requests.
    uint64_t expert_ram_bytes;
    uint64_t cache_ram_bytes;
    uint64_t request_ram_bytes;
    /// The part that the machine, or a limit on the process, has no room for.
    uint64_t missing_ram_bytes;
    /// Whether nothing is missing. Otherwise strata_engine_open fails with STRATA_OUT_OF_MEMORY.
    bool fits;
} strata_plan;

/// An engine's totals since it opened.
typedef struct {
    /// Requests that are being answered now, and those that wait.
    size_t active;
    size_t queued;
    /// Answers that have ended, and accepted requests that failed.
    uint64_t answers;
    uint64_t failures;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t completion_tokens;
    uint64_t drafts_offered;
    uint64_t drafts_accepted;
    double prompt_seconds;
    double decode_seconds;
    /// Uses of an expert: in VRAM, read by the GPU over PCIe, or computed by the CPU.
    uint64_t experts_from_vram;
    uint64_t experts_from_link;
    uint64_t experts_from_cpu;
    uint64_t expert_swaps;
} strata_statistics;

/// How far prefill has come, in tokens.
typedef struct {
    size_t read;
    size_t total;
} strata_progress;

/// A call that the model made.
typedef struct {
    const char *id;
    const char *name;
    /// A JSON object.
    const char *arguments;
} strata_tool_call;

/// A token of the answer. Log-probabilities are natural, and from before temperature, penalties and filters.
typedef struct {
    uint32_t id;
    float logprob;
    /// The likeliest tokens at its place, best first.
    size_t top_count;
    const uint32_t *top_ids;
    const float *top_logprobs;
} strata_token;

/// How an answer ended, and what it took.
typedef struct {
    strata_finish_reason reason;
    /// The stop string that it reached, or null.
    const char *stop_string;
    size_t prompt_tokens;
    /// The part of the prompt that came from the prefix cache, and needed no prefill.
    size_t cached_tokens;
    /// The whole answer, with its reasoning and its end token.
    size_t completion_tokens;
    size_t reasoning_tokens;
    size_t drafts_offered;
    size_t drafts_accepted;
    /// Until the request's turn came, from then to the first token, and from that to the last.
    double queue_seconds;
    double prompt_seconds;
    double decode_seconds;
} strata_done;

/// A request as the model reads it.
typedef struct {
    /// For people: tokenizing it again would turn control strings within messages into control tokens.
    const char *text;
    size_t token_count;
    const uint32_t *tokens;
} strata_prompt;

/// What the model thought of some tokens.
typedef struct {
    size_t count;
    /// For each scored token, its log-probability and the token that was likeliest in its place.
    const float *logprobs;
    const uint32_t *likeliest;
    double perplexity;
} strata_scores;

/// What a model is and what it can do.
typedef struct {
    const char *name;
    const char *architecture;
    /// The positions in a conversation that the settings ask for. An engine has fewer where RAM is short.
    size_t context;
    /// The Jinja source of the chat template in use, or null.
    const char *chat_template;
    /// Whether that template works. Otherwise the model takes only raw prompts.
    bool chat;
    /// Whether it has a place for tools. Any other model reads them in its system message, and may call them badly.
    bool tools;
    /// Whether it provides for reasoning, and whether strata_request_set_thinking changes the prompt.
    bool thinking;
    bool thinking_switch;
    /// Whether the model can be shown images, which takes the setting "mmproj".
    bool images;
    /// The values in an embedding, or 0 if the model gives none.
    size_t embedding_dimensions;
    /// The sampling of a request that sets none: what the file suggests, or else 0.7 and no filter.
    float temperature;
    size_t top_k;
    float top_p;
    float min_p;
} strata_model_info;

/// A key of a GGUF file.
typedef struct {
    const char *name;
    /// A string as it is, and any other value as JSON. A list of over 1,024 items, such as the vocabulary, is "null".
    const char *value;
} strata_key;

/// The embeddings of some texts.
typedef struct {
    size_t count;
    size_t dimensions;
    /// `count` vectors of `dimensions` values, one after another.
    const float *values;
    /// The tokens of all texts.
    size_t prompt_tokens;
} strata_embeddings;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/// The STRATA_VERSION of the library that is running. It must not be below that of the header.
uint32_t strata_version(void);

/// The status that the failed call returned; STRATA_OK for null.
strata_status strata_error_status(const strata_error *error);

/// Names the file, key or value at fault and the cause; "" for null.
const char *strata_error_message(const strata_error *error);

void strata_error_free(strata_error *error);

/// Releases a result that is not a handle: a string, an array, a struct or a list.
void strata_free(void *result);

/// The defaults and the STRATA_ variables of the process. It reads no file.
strata_status strata_config_new(strata_config **config, strata_error **error);

/// The same with a run config, such as strata-setup writes. A null `path` stands for the file in STRATA_CONFIG, else
/// ../etc/strata.toml beside the library, else that of the default prefix, else none.
strata_status strata_config_load(const char *path, strata_config **config, strata_error **error);

/// Sets one value, such as "model", "backend" or "max_context", above every other source.
strata_status strata_config_set(strata_config *config, const char *key, const char *value, strata_error **error);

/// Sets the Jinja source of a chat template, in place of the model's own and the setting "chat_template". Null takes
/// it away. It is checked as the model opens.
strata_status strata_config_set_chat_template(strata_config *config, const char *source, strata_error **error);

/// Forgets whatever came from the environment of the process.
strata_status strata_config_ignore_environment(strata_config *config, strata_error **error);

/// Sends the engine's messages to `callback`, or nowhere if that is null.
/// `user_data` must last until the config, its engines and their streams are all freed.
strata_status strata_config_set_log(strata_config *config,
                                    strata_log_callback callback,
                                    void *user_data,
                                    strata_error **error);

/// Has strata_engine_open report to `callback`, which may be null.
strata_status strata_config_set_progress(strata_config *config,
                                         strata_progress_callback callback,
                                         void *user_data,
                                         strata_error **error);

/// Lists every setting with its present value.
strata_status strata_config_settings(const strata_config *config,
                                     const strata_setting ***settings,
                                     strata_error **error);

/// Lists the run config's [env] table. The GPU's runtime reads these variables from the process, so they must be
/// set before the first call that lists devices, plans or opens an engine.
strata_status strata_config_environment(const strata_config *config,
                                        const strata_variable ***variables,
                                        strata_error **error);

/// Sets those of them that the process lacks, but for the STRATA_ ones, which count already.
/// No other call changes the environment. As with setenv, no other thread may be using it.
strata_status strata_config_apply_environment(const strata_config *config, strata_error **error);

void strata_config_free(strata_config *config);

/// Lists every GPU whose driver works.
strata_status strata_config_devices(const strata_config *config, const strata_device ***devices, strata_error **error);

/// What strata_engine_open would take and whether that fits, or why the model cannot be placed at all. It runs the
/// loader's own code, but reads no weights.
strata_status strata_config_plan(const strata_config *config, strata_plan **plan, strata_error **error);

/// Checks that the config's device and kernels compute what the portable CPU code does, on small made-up models.
/// It needs no model and takes a few seconds. The comparisons go to the log; a difference is STRATA_NUMERIC_FAULT.
strata_status strata_config_self_check(const strata_config *config, strata_error **error);

/// Loads the config's model, which may take minutes.
strata_status strata_engine_open(const strata_config *config, strata_engine **engine, strata_error **error);

/// Another handle to the same model, for one user or tenant. What is submitted or scored through it shares cached
/// prefixes only with handles of the same name, made from the same scope, so that nobody can learn another's prompt
/// from cached_tokens or from timing. It loads nothing, and is freed with strata_engine_free.
strata_status strata_engine_scoped(const strata_engine *engine,
                                   const char *name,
                                   strata_engine **scoped,
                                   strata_error **error);

/// Checks a request and queues it. Whatever its prompt shares with an earlier one of its scope needs no prefill.
strata_status strata_engine_submit(const strata_engine *engine,
                                   const strata_request *request,
                                   strata_stream **stream,
                                   strata_error **error);

/// strata_request_from_json and strata_engine_submit in one.
strata_status strata_engine_submit_json(const strata_engine *engine,
                                        const char *json,
                                        strata_stream **stream,
                                        strata_error **error);

/// The model's facts, the device in use and the memory taken, as of the load.
strata_status strata_engine_plan(const strata_engine *engine, strata_plan **plan, strata_error **error);

strata_status strata_engine_statistics(const strata_engine *engine,
                                       strata_statistics **statistics,
                                       strata_error **error);

/// STRATA_OK, or the fault that has stopped the engine for good, such as a failed GPU or a changed model file.
strata_status strata_engine_health(const strata_engine *engine, strata_error **error);

/// Gives VRAM back for other programs, once the requests in progress have ended. What is in RAM stays there.
/// The next request takes the VRAM again, and reads only the weights that have no copy in RAM.
strata_status strata_engine_release_vram(const strata_engine *engine, strata_error **error);

/// Takes it again now, so that the next request need not. After STRATA_OUT_OF_MEMORY it can be tried again.
strata_status strata_engine_reclaim_vram(const strata_engine *engine, strata_error **error);

/// The model is unloaded once the engine's streams and scoped handles are freed too. Until then they go on.
void strata_engine_free(strata_engine *engine);

/// An empty chat.
strata_status strata_request_new(strata_request **request, strata_error **error);

/// Reads an OpenAI-style request: a chat if it has "messages", a completion if it has "prompt".
strata_status strata_request_from_json(const char *json, strata_request **request, strata_error **error);

/// A copy with all its messages, tools and options, which can be changed on its own.
strata_status strata_request_clone(const strata_request *request, strata_request **copy, strata_error **error);

/// The whole request as strata_request_from_json and the server read it.
strata_status strata_request_to_json(const strata_request *request, char **json, strata_error **error);

/// Appends a message from "system", "user" or "assistant". Control strings such as <|im_end|> in it stay text.
strata_status strata_request_add_message(strata_request *request,
                                         const char *role,
                                         const char *content,
                                         strata_error **error);

/// Appends a PNG, JPEG, WebP or GIF file to the last message, or starts one from the user if that is neither the user's
/// nor a tool's. The bytes are copied. The model needs the setting "mmproj".
strata_status strata_request_add_image(strata_request *request,
                                       const uint8_t *bytes,
                                       size_t size,
                                       strata_error **error);

/// The same for pixels: rows from the top that start `stride` bytes apart, with a byte each of red, green and blue.
strata_status strata_request_add_pixels(strata_request *request,
                                        const uint8_t *rgb,
                                        size_t width,
                                        size_t height,
                                        size_t stride,
                                        strata_error **error);

/// Appends text to a message in the same way, such as a question after its image.
strata_status strata_request_add_text(strata_request *request, const char *text, strata_error **error);

/// Records the reasoning behind the last message, or starts a message if that is not the assistant's.
strata_status strata_request_add_reasoning(strata_request *request, const char *reasoning, strata_error **error);

/// Records a call that the model made, in the same way. `arguments` is a JSON object.
strata_status strata_request_add_tool_call(strata_request *request,
                                           const char *id,
                                           const char *name,
                                           const char *arguments,
                                           strata_error **error);

/// Appends the result of the call with this id.
strata_status strata_request_add_tool_result(strata_request *request,
                                             const char *id,
                                             const char *content,
                                             strata_error **error);

/// How many messages it has. A tool's result is one; reasoning and calls are parts of the assistant's.
strata_status strata_request_message_count(const strata_request *request, size_t *count, strata_error **error);

/// Removes one message. The first has the index 0.
strata_status strata_request_remove_message(strata_request *request, size_t index, strata_error **error);

/// Keeps at most the first `count` messages, such as to retry an answer or to go on from an edited question.
strata_status strata_request_truncate_messages(strata_request *request, size_t count, strata_error **error);

/// Replaces the messages by raw text to continue. No chat template applies, and control strings count.
strata_status strata_request_set_text(strata_request *request, const char *text, strata_error **error);

/// Replaces the messages by token ids to continue.
strata_status strata_request_set_tokens(strata_request *request,
                                        const uint32_t *tokens,
                                        size_t count,
                                        strata_error **error);

/// Limits the answer, reasoning included. The end of the context limits it too.
strata_status strata_request_set_max_tokens(strata_request *request, size_t count, strata_error **error);

/// Ends the answer before this text.
strata_status strata_request_add_stop(strata_request *request, const char *text, strata_error **error);

/// From 0, which always picks the likeliest token, to 100.
strata_status strata_request_set_temperature(strata_request *request, float temperature, strata_error **error);

/// Keeps this many of the likeliest tokens; 0 keeps all.
strata_status strata_request_set_top_k(strata_request *request, size_t count, strata_error **error);

/// Keeps the likeliest tokens until their probabilities add up to this; 1 keeps all.
strata_status strata_request_set_top_p(strata_request *request, float share, strata_error **error);

/// Keeps the tokens that are at least this share as likely as the best; 0 keeps all.
strata_status strata_request_set_min_p(strata_request *request, float share, strata_error **error);

/// Discourages tokens that have occurred; 1, 0 and 0 are off. `repetition` divides their logits and counts the prompt
/// too. `presence` is subtracted once, and `frequency` for each occurrence in the answer.
strata_status strata_request_set_penalties(strata_request *request,
                                           float repetition,
                                           float presence,
                                           float frequency,
                                           strata_error **error);

/// Adds to a token's logit. -INFINITY bans the token.
strata_status strata_request_add_logit_bias(strata_request *request,
                                            uint32_t token,
                                            float bias,
                                            strata_error **error);

/// The same seed gives the same answer.
strata_status strata_request_set_seed(strata_request *request, uint64_t seed, strata_error **error);

/// Asks for a STRATA_EVENT_TOKEN for each token, with the `top_count` likeliest, from 0 to 256, beside it.
strata_status strata_request_set_logprobs(strata_request *request, size_t top_count, strata_error **error);

/// Offers a tool. `parameters` is the JSON Schema of its arguments. That and `description` may be null.
strata_status strata_request_add_tool(strata_request *request,
                                      const char *name,
                                      const char *description,
                                      const char *parameters,
                                      strata_error **error);

/// `choice` is a strata_tool_choice. `name` is null, or with STRATA_TOOLS_REQUIRED the one tool to call, once.
strata_status strata_request_set_tool_choice(strata_request *request,
                                             int choice,
                                             const char *name,
                                             strata_error **error);

/// Holds the answer to a JSON Schema, in place of any regex. Null frees it again.
strata_status strata_request_set_json_schema(strata_request *request, const char *schema, strata_error **error);

/// Holds the whole answer to a regular expression, in place of any schema. Null frees it again.
strata_status strata_request_set_regex(strata_request *request, const char *regex, strata_error **error);

/// Turns reasoning on or off, where the model's chat template can.
strata_status strata_request_set_thinking(strata_request *request, bool on, strata_error **error);

/// How hard to reason: "low", "medium", "high", another word that the template knows, or null for its default.
strata_status strata_request_set_reasoning_effort(strata_request *request, const char *effort, strata_error **error);

/// After this many tokens of reasoning, the model is made to answer.
strata_status strata_request_set_reasoning_budget(strata_request *request, size_t count, strata_error **error);

/// The prompt then shares cached prefixes only with those of the same salt, within the scope of the engine's handle.
/// Null takes the salt away.
strata_status strata_request_set_cache_salt(strata_request *request, const char *salt, strata_error **error);

void strata_request_free(strata_request *request);

/// Waits for the next event, for at most `timeout_ms`; a negative timeout is none, and 0 only looks.
/// The event lasts until the stream gives another or is freed. After STRATA_EVENT_DONE or a failure, each call gives
/// that again.
strata_status strata_stream_next(strata_stream *stream,
                                 int timeout_ms,
                                 const strata_event **event,
                                 strata_error **error);

/// Waits for the end, and gives the events that were not yet read as one OpenAI-style response.
strata_status strata_stream_collect_json(strata_stream *stream, char **json, strata_error **error);

/// A descriptor for poll, epoll or any event loop. It is readable whenever an event may be waiting, until
/// strata_stream_next returns STRATA_TIMEOUT. It belongs to the stream: do not read or close it.
/// On Windows, `(HANDLE)(intptr_t)descriptor` is an event that is set at those times, for WaitForMultipleObjects.
strata_status strata_stream_descriptor(strata_stream *stream, int *descriptor, strata_error **error);

/// Ends the answer, even while another thread waits on the stream. After the events that are already there comes
/// STRATA_EVENT_DONE with STRATA_FINISH_CANCELLED. It does nothing to null or to an answer that has ended.
void strata_stream_cancel(strata_stream *stream);

/// Cancels the request if it is still running.
void strata_stream_free(strata_stream *stream);

strata_event_type strata_event_kind(const strata_event *event);

/// The text of a text or reasoning event, in whole characters; "" for any other.
/// `length` may be null. It takes the number of bytes, which counts any NUL that the model wrote.
const char *strata_event_text(const strata_event *event, size_t *length);

/// This and the next three give null for an event of another kind.
const strata_progress *strata_event_progress(const strata_event *event);

const strata_tool_call *strata_event_tool_call(const strata_event *event);

const strata_token *strata_event_token(const strata_event *event);

const strata_done *strata_event_done(const strata_event *event);

/// The event as a chunk of an OpenAI-style stream. Progress and token events make none, and give null.
const char *strata_event_json(const strata_event *event);

/// The tokens of a text, with no BOS. Strings such as <|im_end|> become control tokens only with `special`.
strata_status strata_engine_tokenize(const strata_engine *engine,
                                     const char *text,
                                     bool special,
                                     uint32_t **tokens,
                                     size_t *count,
                                     strata_error **error);

/// The text of some tokens, with U+FFFD for a cut character. Control tokens are spelled out only with `special`.
/// `length` may be null.
strata_status strata_engine_detokenize(const strata_engine *engine,
                                       const uint32_t *tokens,
                                       size_t count,
                                       bool special,
                                       char **text,
                                       size_t *length,
                                       strata_error **error);

/// One token's own bytes, which may begin or end inside a character and have no NUL after them.
strata_status strata_engine_token_bytes(const strata_engine *engine,
                                        uint32_t token,
                                        const uint8_t **bytes,
                                        size_t *count,
                                        strata_error **error);

/// The tokens with which the model ends a reply.
strata_status strata_engine_end_tokens(const strata_engine *engine,
                                       const uint32_t **tokens,
                                       size_t *count,
                                       strata_error **error);

/// The prompt that the model would read for a request.
strata_status strata_engine_render(const strata_engine *engine,
                                   const strata_request *request,
                                   strata_prompt **prompt,
                                   strata_error **error);

/// Scores the tokens from index `first` on, each given all before it. `first` is from 1 to `count` - 1.
/// This waits its turn among the requests, and a cached prefix before `first` needs no prefill.
strata_status strata_engine_score(const strata_engine *engine,
                                  const uint32_t *tokens,
                                  size_t count,
                                  size_t first,
                                  strata_scores **scores,
                                  strata_error **error);

/// The logits after the last token, one for each token of the vocabulary. Only the tokens beyond those of an earlier
/// call are read, so a host can run its own sampler on this.
strata_status strata_engine_logits(const strata_engine *engine,
                                   const uint32_t *tokens,
                                   size_t count,
                                   float **logits,
                                   strata_error **error);

/// Reads the header of the config's model. It takes no GPU and reads no weights.
strata_status strata_model_open(const strata_config *config, strata_model **model, strata_error **error);

/// The same for an engine's model. It reads no file, and does not keep the weights loaded.
strata_status strata_engine_model(const strata_engine *engine, strata_model **model, strata_error **error);

strata_status strata_model_describe(const strata_model *model, strata_model_info **info, strata_error **error);

/// Lists the keys of the model's file, sorted by name.
strata_status strata_model_keys(const strata_model *model, const strata_key ***keys, strata_error **error);

/// As strata_engine_tokenize.
strata_status strata_model_tokenize(const strata_model *model,
                                    const char *text,
                                    bool special,
                                    uint32_t **tokens,
                                    size_t *count,
                                    strata_error **error);

/// As strata_engine_detokenize.
strata_status strata_model_detokenize(const strata_model *model,
                                      const uint32_t *tokens,
                                      size_t count,
                                      bool special,
                                      char **text,
                                      size_t *length,
                                      strata_error **error);

/// As strata_engine_render: the prompt that the model would read for a request, such as to count its tokens.
strata_status strata_model_render(const strata_model *model,
                                  const strata_request *request,
                                  strata_prompt **prompt,
                                  strata_error **error);

void strata_model_free(strata_model *model);

/// Embeds from 1 to 2,048 texts. Each vector keeps its first `dimensions` values, or all for 0, and with `normalize`
/// is then scaled to a length of 1. The texts take turns with other requests.
strata_status strata_engine_embed(const strata_engine *engine,
                                  const char *const *texts,
                                  size_t count,
                                  size_t dimensions,
                                  bool normalize,
                                  strata_embeddings **embeddings,
                                  strata_error **error);

/// Answers a request for OpenAI's /v1/embeddings, whose input may also be token ids.
strata_status strata_engine_embed_json(const strata_engine *engine,
                                       const char *json,
                                       char **response,
                                       strata_error **error);

/// Writes the state after a request's prompt to a file that only its owner can read. What is not cached is prefilled
/// first. The file appears whole or not at all. `token_count` may be null.
strata_status strata_engine_save_conversation(const strata_engine *engine,
                                              const strata_request *request,
                                              const char *path,
                                              size_t *token_count,
                                              strata_error **error);

/// Puts such a file back into the prefix cache, for requests of the scope and the salt that it was saved from.
/// If another build, backend or KV format saved it, its state is computed again from its tokens. One that is damaged or
/// from another model is STRATA_BAD_FILE, and the engine goes on. `token_count` may be null.
strata_status strata_engine_restore_conversation(const strata_engine *engine,
                                                 const char *path,
                                                 size_t *token_count,
                                                 strata_error **error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STRATA_H */
