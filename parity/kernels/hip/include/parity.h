// What parity gives a HIP candidate. The candidate defines, and launches its kernels on call.stream in:
//
//     extern "C" hipError_t run(const ParityCall& call);
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// A tensor, or a number if `data` is null.
struct ParityArgument {
    const char* name;
    void* data;
    int64_t dims;
    const int64_t* shape;
    const int64_t* strides;  // In elements.
    int64_t integer;
    double real;

    template <typename T>
    T* as() const {
        return static_cast<T*>(data);
    }
};

struct ParityCall {
    hipStream_t stream;
    int64_t count;
    const ParityArgument* arguments;

    // The argument that the task calls by this name, such as "out".
    const ParityArgument& operator[](const char* name) const {
        for (int64_t i = 0; i < count; ++i)
            if (!std::strcmp(arguments[i].name, name)) return arguments[i];
        std::fprintf(stderr, "the task has no argument '%s'\n", name);
        std::_Exit(1);
    }
};
