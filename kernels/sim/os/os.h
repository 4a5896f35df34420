// What the simulator needs of Linux or Windows. The files beside this one are named for their system.
#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace sim {
// A file in the folder of this copy of the library.
std::filesystem::path beside_library(const char* name);

// The start of a file, shared with every process that has it open. Null if there is none.
void* map_file(const std::filesystem::path& path, size_t bytes);

// Address space that faults wherever it has not been committed.
char* reserve(size_t bytes);
void commit(char* start, size_t bytes);
void unreserve(char* start, size_t bytes);

// Whether Linux may back this address with transparent huge pages, or has done so.
bool may_use_huge_pages(const void* address);

// Whether the whole range is still in the address space.
bool is_mapped(const void* start, size_t bytes);

// While a thread has this set, a stray access fails its launch, as on a GPU.
extern thread_local bool in_kernel;

using HostThread = uintptr_t;
HostThread this_host_thread();

// Stops a thread of the host wherever it is, as SIGSTOP or a slow disk would, for as long as `is_stopped` holds.
// One that holds a lock which the GPU's thread needs must go on in the end.
void stop_thread(HostThread thread, std::atomic<bool>& is_stopped);
constexpr int LONGEST_STOP_MILLISECONDS = 20'000;

// How the system's display driver names a card. It is 0 where there is no such driver.
uint64_t luid_of(int card);

// A module's ELF file, ready to run.
class Image {
public:
    ~Image();
    // Returns why it could not, or nothing.
    std::string load(const char* file);
    const void* find(const std::string& symbol) const;
    // This thread's copy of the SHARED variables.
    void* shared() const;

    size_t shared_bytes = 0;

private:
#ifdef _WIN32
    char* base = nullptr;
    std::map<std::string, const void*> symbols;
#else
    void* library = nullptr;
    size_t id = 0;
    int file = -1;
#endif
};
}  // namespace sim
