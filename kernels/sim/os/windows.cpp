#define NOMINMAX
#include <windows.h>

#include <thread>

#include "os.h"
#include "../lanes.h"

extern "C" IMAGE_DOS_HEADER __ImageBase;

namespace sim {
thread_local bool in_kernel;

namespace {
LONG on_exception(EXCEPTION_POINTERS* exception) {
    bool is_stray = in_kernel && exception->ExceptionRecord->ExceptionCode == EXCEPTION_ACCESS_VIOLATION;
    if (is_stray) fault("an access outside any allocation", nullptr, 0);
    return EXCEPTION_CONTINUE_SEARCH;
}

__attribute__((constructor)) void catch_stray_accesses() { AddVectoredExceptionHandler(true, on_exception); }
}  // namespace

std::filesystem::path beside_library(const char* name) {
    std::wstring self(1 << 15, 0);
    self.resize(GetModuleFileNameW((HMODULE)&__ImageBase, self.data(), self.size()));
    return std::filesystem::path(self).replace_filename(name);
}

void* map_file(const std::filesystem::path& path, size_t bytes) {
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE file = CreateFileW(path.c_str(), GENERIC_READ | GENERIC_WRITE, sharing, nullptr, OPEN_EXISTING, 0, nullptr);
    if (file == INVALID_HANDLE_VALUE) return nullptr;
    HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READWRITE, 0, 0, nullptr);
    void* start = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, bytes);
    return CloseHandle(mapping), CloseHandle(file), start;
}

char* reserve(size_t bytes) { return (char*)VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS); }
void commit(char* start, size_t bytes) { VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE); }
void unreserve(char* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

bool may_use_huge_pages(const void*) { return false; }

bool is_mapped(const void* start, size_t bytes) {
    MEMORY_BASIC_INFORMATION region;
    for (auto at = (const char*)start; at < (const char*)start + bytes; at = (char*)region.BaseAddress + region.RegionSize)
        if (!VirtualQuery(at, &region, sizeof region) || region.State != MEM_COMMIT) return false;
    return true;
}

HostThread this_host_thread() { return GetCurrentThreadId(); }

// The thread that stops the other is there first, since starting one takes locks that the other may hold.
void stop_thread(HostThread id, std::atomic<bool>& is_stopped) {
    std::atomic<bool> has_stopped = false;
    is_stopped = true;
    std::thread([id, &is_stopped, &has_stopped] {
        HANDLE thread = OpenThread(THREAD_SUSPEND_RESUME, false, id);
        SuspendThread(thread);
        has_stopped = true;
        for (auto end = GetTickCount64() + LONGEST_STOP_MILLISECONDS; is_stopped && GetTickCount64() < end;) Sleep(1);
        ResumeThread(thread), CloseHandle(thread);
    }).detach();
    while (!has_stopped) Sleep(0);
}
}  // namespace sim
