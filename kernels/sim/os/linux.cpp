#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "../runtime.h"

// The dynamic linker's way to this thread's copy of a module's thread-local variables.
extern "C" void* __tls_get_addr(const size_t module_and_offset[2]);

namespace sim {
thread_local bool in_kernel;

namespace {
struct sigaction earlier_handler;

void on_stray_access(int signal, siginfo_t* information, void* context) {
    if (in_kernel) fault("an access outside any allocation", nullptr, 0);
    if (earlier_handler.sa_flags & SA_SIGINFO) return earlier_handler.sa_sigaction(signal, information, context);
    sigaction(signal, &earlier_handler, nullptr);
}

// AddressSanitizer has more to say, so it keeps its handler.
__attribute__((constructor)) void catch_stray_accesses() {
    struct sigaction action {};
    action.sa_sigaction = on_stray_access, action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    if (!dlsym(RTLD_DEFAULT, "__asan_init")) sigaction(SIGSEGV, &action, &earlier_handler);
}

void on_stop(int, siginfo_t* information, void*) {
    auto& is_stopped = *(std::atomic<bool>*)information->si_value.sival_ptr;
    int earlier_error = errno;
    for (int slept = 0; is_stopped && slept < LONGEST_STOP_MILLISECONDS; slept++) usleep(1000);
    errno = earlier_error;
}
}  // namespace

std::filesystem::path beside_library(const char* name) {
    Dl_info self;
    dladdr(&knobs, &self);
    return std::filesystem::path(self.dli_fname).replace_filename(name);
}

void* map_file(const std::filesystem::path& path, size_t bytes) {
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return close(file), start;
}

char* reserve(size_t bytes) { return (char*)mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0); }
void commit(char* start, size_t bytes) { mprotect(start, bytes, PROT_READ | PROT_WRITE); }
void unreserve(char* start, size_t bytes) { munmap(start, bytes); }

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

HostThread this_host_thread() { return pthread_self(); }

void stop_thread(HostThread thread, std::atomic<bool>& is_stopped) {
    struct sigaction action {};
    action.sa_sigaction = on_stop;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(SIGUSR2, &action, nullptr);
    is_stopped = true;
    sigval value;
    value.sival_ptr = &is_stopped;
    pthread_sigqueue(thread, SIGUSR2, value);
}

uint64_t luid_of(int) { return 0; }

// The file stays open so that no other module gets its name.
std::string Image::load(const char* image) {
    auto& header = *(const Elf64_Ehdr*)image;
    ssize_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
    file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, image, bytes) != bytes) return "the module cannot be copied";
    std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
    library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
    dlinfo(library, RTLD_DI_TLS_MODID, &id);
    auto segments = (const Elf64_Phdr*)(image + header.e_phoff);
    for (int at = 0; at < header.e_phnum; at++)
        if (segments[at].p_type == PT_TLS) shared_bytes = segments[at].p_memsz;
    return "";
}

Image::~Image() {
    if (library) dlclose(library);
    close(file);
}

const void* Image::find(const std::string& symbol) const { return dlsym(library, symbol.c_str()); }

void* Image::shared() const {
    const size_t start[2] = {id, 0};
    return __tls_get_addr(start);
}
}  // namespace sim
