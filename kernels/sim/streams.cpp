// Streams, each a thread that runs behind its caller, with events, capture and graphs.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime.h"

namespace sim {
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// One recording of an event.
struct Marker {
    bool passed = false;
    Clock::time_point time;
    // Where it is queued. That stream exists until it has passed.
    Stream* stream = nullptr;
};

struct Capture {
    std::vector<Work> works;
    bool spoilt = false;
};

struct Event {
    bool timed;
    std::shared_ptr<Marker> marker;
    Counted counted;
};

// Always one line of steps. HIP is slow to run a graph that forks, so a capture takes no event here.
struct Graph {
    std::shared_ptr<std::vector<Work>> works;
    Counted counted;
};

struct Stream {
    // The order of creation among the live streams.
    int64_t number = 0;
    // The front stays queued while it runs.
    std::deque<std::function<void()>> queue;
    // How many steps at the back of the queue wait for a flush.
    size_t held_back = 0;
    std::condition_variable queued;
    bool closing = false;
    std::atomic<bool> was_reset = false;
    std::unique_ptr<Capture> capture;
    Multiprocessor processor;
    std::thread thread;
    Counted counted;
};

namespace {
constexpr int EAGER_POLLS = 8;

// One lock guards every stream and event. Never destroyed, because a stream's thread may outlive `main`.
struct Streams {
    std::mutex mutex;
    std::condition_variable progress;
    std::vector<Stream*> all;
}& streams = *new Streams;

thread_local Capture* own_capture;
std::atomic<bool> host_is_stopped;

void serve(Stream& stream) {
    Lock lock(streams.mutex);
    for (;;) {
        stream.queued.wait(lock, [&] { return stream.closing || stream.queue.size() > stream.held_back; });
        if (stream.queue.empty()) return;
        auto& step = stream.queue.front();
        lock.unlock();
        stream.processor.waited = {};
        step();
        lock.lock();
        stream.queue.pop_front();
        if (stream.queue.empty()) streams.progress.notify_all();
    }
}

Status push(Stream& stream, std::function<void()> step) {
    stream.queue.push_back(std::move(step));
    stream.held_back = knobs->defers_launches ? stream.held_back + 1 : 0;
    stream.queued.notify_one();
    return SUCCESS;
}

void flush(Stream* stream) {
    if (std::exchange(stream->held_back, 0)) stream->queued.notify_one();
}

// A hang ends as with a real driver's reset: the streams that exist then never run anything again.
void hang() {
    for (knobs->hanging = 1; knobs->hanging;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Lock lock(streams.mutex);
    for (Stream* stream : streams.all) stream->was_reset = true;
}

void perform(Stream& stream, const Work& work) {
    if (knobs->delay_microseconds && knobs->delayed_stream == stream.number) {
        std::this_thread::sleep_for(std::chrono::microseconds(knobs->delay_microseconds));
    }
    if (is_due(knobs->hang_in)) hang();
    if (!stream.was_reset && !device_fault) work(stream.processor);
}

Status refuse_fork(Stream& stream) {
    stream.capture->spoilt = true;
    return refuse(FORBIDDEN_IN_CAPTURE, "an event in a capture, which would fork its graph");
}

// A host that keeps on asking is made to sleep, because this GPU needs its core.
template <class Done> Status poll(Lock& lock, Done is_done) {
    thread_local int in_vain;
    if (in_vain > EAGER_POLLS) streams.progress.wait_for(lock, std::chrono::milliseconds(1), is_done);
    in_vain = is_done() ? 0 : std::min(in_vain, EAGER_POLLS) + 1;
    return device_fault ? device_fault.load() : in_vain ? NOT_READY : SUCCESS;
}
}  // namespace

Status enqueue(Stream* stream, Work work) {
    TRY(check_card(stream->counted, "a stream"));
    Lock lock(streams.mutex);
    if (!stream->capture) return push(*stream, [stream, work = std::move(work)] { perform(*stream, work); });
    stream->capture->works.push_back(std::move(work));
    return SUCCESS;
}

Status outside_capture(const char* call) {
    if (!own_capture) return SUCCESS;
    own_capture->spoilt = true;
    return refuse(FORBIDDEN_IN_CAPTURE, "%s during a capture", call);
}

void drain() {
    Lock lock(streams.mutex);
    std::for_each(streams.all.begin(), streams.all.end(), flush);
    streams.progress.wait(lock, [] {
        return std::all_of(streams.all.begin(), streams.all.end(),
                           [](Stream* stream) { return stream->queue.empty(); });
    });
}

EXPORT Status hipStreamCreateWithFlags(Stream** result, unsigned) {
    TRY(begin_call(OUT_OF_MEMORY));
    Lock lock(streams.mutex);
    Stream* stream = *result = new Stream;
    stream->number = streams.all.size();
    stream->thread = std::thread(serve, std::ref(*stream));
    streams.all.push_back(stream);
    return SUCCESS;
}

EXPORT Status hipStreamDestroy(Stream* stream) {
    Lock lock(streams.mutex);
    flush(stream);
    streams.progress.wait(lock, [&] { return stream->queue.empty(); });
    streams.all.erase(std::find(streams.all.begin(), streams.all.end(), stream));
    stream->closing = true;
    stream->queued.notify_one();
    lock.unlock();
    stream->thread.join();
    return delete stream, SUCCESS;
}

EXPORT Status hipStreamQuery(Stream* stream) {
    TRY(outside_capture("waiting for a stream"));
    Lock lock(streams.mutex);
    flush(stream);
    return poll(lock, [&] { return stream->queue.empty(); });
}

EXPORT Status hipEventCreateWithFlags(Event** result, unsigned flags) {
    TRY(begin_call(OUT_OF_MEMORY));
    return *result = new Event{!(flags & 2 /* hipEventDisableTiming */), {}, {}}, SUCCESS;
}

EXPORT Status hipEventDestroy(Event* event) { return delete event, SUCCESS; }

EXPORT Status hipEventRecord(Event* event, Stream* stream) {
    TRY(begin_call());
    TRY(check_card(event->counted, "an event"));
    TRY(check_card(stream->counted, "a stream"));
    Lock lock(streams.mutex);
    if (stream->capture) return refuse_fork(*stream);
    event->marker = std::make_shared<Marker>(Marker{false, {}, stream});
    return push(*stream, [marker = event->marker] {
        Lock lock(streams.mutex);
        *marker = {true, Clock::now() + std::chrono::seconds(pretended_seconds)};
        streams.progress.notify_all();
    });
}

EXPORT Status hipStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    TRY(begin_call());
    Lock lock(streams.mutex);
    if (stream->capture) return refuse_fork(*stream);
    if (!event->marker) return SUCCESS;
    return push(*stream, [marker = event->marker] {
        Lock lock(streams.mutex);
        if (!marker->passed) flush(marker->stream);
        streams.progress.wait(lock, [&] { return marker->passed; });
    });
}

EXPORT Status hipEventQuery(Event* event) {
    TRY(outside_capture("waiting for an event"));
    Lock lock(streams.mutex);
    if (event->marker && !event->marker->passed) flush(event->marker->stream);
    return poll(lock, [&] { return !event->marker || event->marker->passed; });
}

EXPORT Status hipEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    Lock lock(streams.mutex);
    for (Event* event : {start, end}) {
        if (!event->timed || !event->marker) return INVALID_HANDLE;
        if (!event->marker->passed) return NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(end->marker->time - start->marker->time).count();
    return SUCCESS;
}

EXPORT Status hipStreamBeginCapture(Stream* stream, unsigned) {
    TRY(begin_call());
    Lock lock(streams.mutex);
    if (stream->capture) return ILLEGAL_STATE;
    stream->capture = std::make_unique<Capture>();
    own_capture = stream->capture.get();
    return SUCCESS;
}

EXPORT Status hipStreamEndCapture(Stream* stream, Graph** result) {
    Lock lock(streams.mutex);
    auto capture = std::move(stream->capture);
    if (!capture) return ILLEGAL_STATE;
    own_capture = nullptr;
    if (capture->spoilt) return CAPTURE_INVALIDATED;
    return *result = new Graph{std::make_shared<std::vector<Work>>(std::move(capture->works)), {}}, SUCCESS;
}

EXPORT Status hipGraphInstantiateWithFlags(Graph** result, Graph* graph, unsigned long long) {
    TRY(begin_call(OUT_OF_MEMORY));
    return *result = new Graph(*graph), SUCCESS;
}

EXPORT Status hipGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
EXPORT Status hipGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

EXPORT Status hipGraphLaunch(Graph* graph, Stream* stream) {
    TRY(begin_call());
    TRY(check_card(graph->counted, "a graph"));
    TRY(check_card(stream->counted, "a stream"));
    Lock lock(streams.mutex);
    if (stream->capture) return refuse(FORBIDDEN_IN_CAPTURE, "launching a graph during a capture");
    return push(*stream, [stream, host = this_host_thread(), works = graph->works] {
        for (const Work& work : *works) {
            if (is_due(knobs->stop_host_in)) stop_thread(host, host_is_stopped);
            perform(*stream, work);
        }
        host_is_stopped = false;
    });
}
}  // namespace sim
