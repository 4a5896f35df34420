// What the simulator finds out about the process that it runs in, and does to it.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>

#include "runtime.h"

namespace sim {
namespace {
// A thread that is stopped while it holds a lock which the GPU's thread needs must go on in the end.
constexpr int LONGEST_STOP_MILLISECONDS = 20'000;

void on_stop(int, siginfo_t* information, void*) {
    auto& is_stopped = *(std::atomic<bool>*)information->si_value.sival_ptr;
    int earlier_error = errno;
    for (int slept = 0; is_stopped && slept < LONGEST_STOP_MILLISECONDS; slept++) usleep(1000);
    errno = earlier_error;
}
}  // namespace

bool may_use_huge_pages(const void* address) {
    if (access("/sys/kernel/mm/transparent_hugepage", F_OK) != 0) return false;
    std::ifstream mappings("/proc/self/smaps");
    bool inside = false;
    for (std::string line; getline(mappings, line);) {
        unsigned long start, end, kibibytes;
        if (sscanf(line.c_str(), "%lx-%lx ", &start, &end) == 2) inside = (uintptr_t)address - start < end - start;
        if (!inside) continue;
        if (sscanf(line.c_str(), "AnonHugePages: %lu", &kibibytes) == 1 && kibibytes > 0) return true;
        // Many systems use them wherever MADV_NOHUGEPAGE has not set this flag.
        if (line.rfind("VmFlags:", 0) == 0) return line.find(" nh") == line.npos;
    }
    return false;
}

bool is_mapped(const void* start, size_t bytes) {
    size_t within_page = (uintptr_t)start % getpagesize();
    return msync((char*)start - within_page, within_page + bytes, MS_ASYNC) == 0;
}

void stop_thread(pthread_t thread, std::atomic<bool>& is_stopped) {
    struct sigaction action {};
    action.sa_sigaction = on_stop;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(SIGUSR2, &action, nullptr);
    is_stopped = true;
    sigval value;
    value.sival_ptr = &is_stopped;
    pthread_sigqueue(thread, SIGUSR2, value);
}
}  // namespace sim
