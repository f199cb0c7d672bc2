// The kernels have no threads of their own. They borrow torch's, through the entry point of the OpenMP runtime that
// torch has loaded, which Python finds. So there is never a second pool, and the compiler needs no OpenMP.
#pragma once

#include <atomic>
#include <cstdint>

struct OpenMpRuntime {
    struct Location {  // LLVM's ident_t
        int32_t reserved = 0, flags = 2, more[2] = {};
        const char* source = ";shoestring;parallel_for;0;0;;";
    };
    using Task = void (*)(int32_t* thread, int32_t* bound, void* data);

    void (*gnu_parallel)(void (*)(void*), void* data, unsigned threads, unsigned flags);
    // LLVM's and Intel's, which torch has on macOS and Windows.
    void (*fork_call)(Location*, int32_t arguments, Task, ...);
    int32_t (*thread_number)(Location*);
    void (*push_threads)(Location*, int32_t thread, int32_t threads);
};

inline OpenMpRuntime OPENMP{};  // without one, the caller's thread does all the work

namespace {

thread_local int THREAD_INDEX = 0;

// From 0, within one `parallel_for`.
inline int thread_index() { return THREAD_INDEX; }

template <class Body> struct Loop {
    const Body& body;
    const int64_t stop, step, share;
    std::atomic<int> arrived{0};
    alignas(64) std::atomic<int64_t> next{0};

    static void work(void* data) {
        Loop& loop = *static_cast<Loop*>(data);
        const Body body = loop.body;  // a local copy, which no store can alias
        const int64_t stop = loop.stop, step = loop.step, share = loop.share;
        THREAD_INDEX = loop.arrived.fetch_add(1, std::memory_order_relaxed);
        for (int64_t first; (first = loop.next.fetch_add(share, std::memory_order_relaxed)) < stop;)
            for (int64_t i = first; i < first + share && i < stop; i += step) body(i);
    }

    static void task(int32_t*, int32_t*, void* data) { work(data); }
};

// Calls body(i) for i = 0, step, 2 step... below `stop`. Threads take a few at a time as they come free, so that an
// efficiency core does not hold up the rest.
template <class Body> inline void parallel_for(int64_t threads, int64_t stop, int64_t step, const Body& body) {
    constexpr int64_t SHARES_A_THREAD = 32;
    const int64_t jobs = (stop + step - 1) / step, share = jobs / (SHARES_A_THREAD * threads);
    Loop<Body> loop{body, stop, step, (share ? share : 1) * step};
    if (threads == 1 || jobs <= 1 || !(OPENMP.gnu_parallel || OPENMP.fork_call)) return Loop<Body>::work(&loop);
    if (!OPENMP.fork_call) return OPENMP.gnu_parallel(Loop<Body>::work, &loop, unsigned(threads), 0);
    static OpenMpRuntime::Location location;
    OPENMP.push_threads(&location, OPENMP.thread_number(&location), int32_t(threads));
    OPENMP.fork_call(&location, 1, Loop<Body>::task, &loop);
}

}  // namespace
