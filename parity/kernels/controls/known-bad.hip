// The compile gate's HIP controls. Each kernel but `sound` must fail the check that it is named after.
#define KERNEL extern "C" __attribute__((global))

typedef short Shorts __attribute__((ext_vector_type(4)));
typedef float Floats __attribute__((ext_vector_type(4)));

KERNEL void sound(const Shorts* a, Floats* out) {
    out[0] = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a[0], a[1], out[0], 0, 0, 0);
}

// It keeps 256 values at once, and a block of 1,024 lanes leaves each lane 128 registers.
KERNEL void spill(volatile float* data) {
    float held[256];
    data += __builtin_amdgcn_workitem_id_x();
#pragma unroll
    for (int i = 0; i < 256; ++i) held[i] = *data;
#pragma unroll
    for (int i = 0; i < 256; ++i) *data = held[i];
}

KERNEL void no_matrix(const float* a, float* out) {
    for (int k = 0; k < 16; ++k) out[0] += a[k] * a[16 + k];
}
