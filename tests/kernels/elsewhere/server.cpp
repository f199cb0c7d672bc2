// Runs the kernels of a library for a test in another process: under an emulator, or with sanitizers.
//
// A request is int64s and bytes: the name, the buffers, the integers (each a buffer's number or -1, and a value to
// add) and eight doubles. The reply is the result and the buffers. Each buffer is allocated at its exact size.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

using N = int64_t;

static void take(void* to, size_t size) {
    if (size && fread(to, 1, size, stdin) != size) _Exit(0);
}

static N number() {
    N n;
    take(&n, 8);
    return n;
}

// On x86-64 and ARM64, integers and doubles travel apart, so one prototype fits every kernel.
template <class Result> static Result call(void* function, const N* n, const double* x) {
    using Kernel = Result (*)(double, double, double, double, double, double, double, double, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N, N);
    return reinterpret_cast<Kernel>(function)(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7],
                                              n[8], n[9], n[10], n[11], n[12], n[13], n[14], n[15], n[16], n[17], n[18], n[19]);
}

int main(int, char** arguments) {
    void* const library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    while (true) {
        std::string name(number(), ' ');
        take(name.data(), name.size());
        std::vector<std::vector<char>> buffers(number());
        for (auto& buffer : buffers) buffer = std::vector<char>(number()), take(buffer.data(), buffer.size());
        N integers[20] = {};
        for (N i = 0, count = number(); i < count; i++) {
            const N buffer = number();
            integers[i] = number() + (buffer < 0 ? 0 : reinterpret_cast<N>(buffers[buffer].data()));
        }
        double doubles[8];
        take(doubles, sizeof doubles);
        void* const function = dlsym(library, name.c_str());
        const double result = number() ? call<double>(function, integers, doubles) : double(call<N>(function, integers, doubles));
        fwrite(&result, 8, 1, stdout);
        for (auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
        fflush(stdout);
    }
}
