// A small HIP candidate for the task hgemm: out = a b^T in bfloat16. It has been compiled, but has never run.
//
//     parity kernel compile --source examples/kernels/hgemm.hip --arch gfx950 --matrix
//     parity kernel run hgemm --backend rocm --candidate examples/kernels/hgemm.hip
#include <parity.h>

using Operand = short __attribute__((ext_vector_type(4)));  // The bits of four bfloat16 values.
using Sums = float __attribute__((ext_vector_type(4)));

constexpr int TILE = 16, WAVES = 4, LANES = 64;

// Four values of a row from column `at` on, with zeros beyond its end.
__device__ Operand load(const short* row, int at, int k) {
    Operand values = {};
    for (int i = 0; i < 4; ++i) values[i] = at + i < k ? row[at + i] : 0;
    return values;
}

// A block computes one 16 x 16 tile. Its waves share out K, and add up their parts through LDS.
__global__ __launch_bounds__(WAVES * LANES) void multiply(const short* a, const short* b, __bf16* out, int m, int n, int k) {
    __shared__ Sums parts[WAVES][LANES];
    const int wave = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, line = lane % TILE, group = lane / TILE * 4;

    // A tile that overhangs reads the last row again.
    a += int64_t(min(top + line, m - 1)) * k;
    b += int64_t(min(left + line, n - 1)) * k;
    Sums sums = {};
    for (int at = wave * TILE; at < k; at += WAVES * TILE)
        sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(load(a, at + group, k), load(b, at + group, k), sums, 0, 0, 0);

    parts[wave][lane] = sums;
    __syncthreads();
    if (wave) return;
    for (int other = 1; other < WAVES; ++other) sums += parts[other][lane];
    // A lane holds four rows of one column.
    for (int i = 0; i < 4; ++i)
        if (top + group + i < m && left + line < n) out[int64_t(top + group + i) * n + left + line] = __bf16(sums[i]);
}

extern "C" hipError_t run(const ParityCall& call) {
    const auto &a = call["a"], &b = call["b"];
    const int m = a.shape[0], n = b.shape[0], k = a.shape[1];
    const dim3 grid((m + TILE - 1) / TILE, (n + TILE - 1) / TILE);
    multiply<<<grid, WAVES * LANES, 0, call.stream>>>(a.as<short>(), b.as<short>(), call["out"].as<__bf16>(), m, n, k);
    return hipGetLastError();
}
