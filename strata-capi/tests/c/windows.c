/* What only a program for Windows needs of the DLL. Arguments: a model, and a folder to write in. */

#include <windows.h>

#include "check.h"

static void an_event_loop_waits_on_the_descriptor(const strata_engine *engine) {
    strata_stream *stream = submit(engine, STORY(20));
    const strata_event *event;
    sum total = {0};
    int descriptor;
    OK(strata_stream_descriptor, stream, &descriptor);
    for (bool goes_on = true; goes_on;) {
        CHECK(WaitForSingleObject((HANDLE)(intptr_t)descriptor, 60000) == WAIT_OBJECT_0);
        while (goes_on && strata_stream_next(stream, 0, &event, &error) == STRATA_OK) goes_on = add(&total, event);
        CHECK(!error);
    }
    strata_stream_free(stream);
    CHECK(total.tokens == 20 && same_answer(total, finish(submit(engine, STORY(20)))));
}

static void paths_are_utf8_whatever_the_code_page(const strata_engine *engine) {
    strata_request *request;
    strata_config *config;
    size_t saved, restored;
    CHECK(GetACP() != CP_UTF8);
    OK(strata_request_from_json, STORY(1), &request);
    OK(strata_engine_save_conversation, engine, request, "Zoë 模型.kv", &saved);
    CHECK(GetFileAttributesW(L"Zoë 模型.kv") != INVALID_FILE_ATTRIBUTES);
    OK(strata_engine_restore_conversation, engine, "ZOË 模型.KV", &restored);
    CHECK(saved > 0 && restored == saved);
    FAILS(STRATA_INVALID_ARGUMENT, "not UTF-8", strata_config_load, "Zo\xeb.toml", &config);
    strata_request_free(request);
}

/* A thread of the engine's may outlive it, so its code must too. */
static void the_dll_stays_loaded(void) {
    WCHAR path[MAX_PATH];
    GetModuleFileNameW(GetModuleHandleW(L"strata.dll"), path, MAX_PATH);
    CHECK(CopyFileW(path, L"copy.dll", FALSE));
    HMODULE copy = LoadLibraryW(L".\\copy.dll");
#define IN_COPY(name) ((__typeof__(&name))(void (*)(void))GetProcAddress(copy, #name))
    strata_config *config;
    strata_engine *engine;
    OK(IN_COPY(strata_config_new), &config);
    OK(IN_COPY(strata_config_set), config, "model", model);
    OK(IN_COPY(strata_engine_open), config, &engine);
    IN_COPY(strata_engine_free)(engine);
    IN_COPY(strata_config_free)(config);
    CHECK(FreeLibrary(copy) && GetModuleHandleW(L"copy.dll") == copy);
}

int main(int count, char **arguments) {
    CHECK(count == 3 && SetCurrentDirectoryA(arguments[2]));
    model = arguments[1];
    strata_engine *engine = open_engine();
    an_event_loop_waits_on_the_descriptor(engine);
    paths_are_utf8_whatever_the_code_page(engine);
    strata_engine_free(engine);
    the_dll_stays_loaded();
    return 0;
}
