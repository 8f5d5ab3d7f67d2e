// The compile gate's HIP control for LDS. It has a file of its own, because the compiler stops at it.
extern "C" __attribute__((global)) void lds(float* data, int at) {
    __attribute__((shared)) volatile float tile[64 << 10];
    tile[at] = data[0];
    data[1] = tile[at + 1];
}
