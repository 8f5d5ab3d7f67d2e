from tasks.triton2triton.vllm.triton_ssd_chunk_cumsum.source.triton_ssd_chunk_cumsum import chunk_cumsum_fwd


def run(decay, steps, dt, rate, bias, starts, chunk):
    return chunk_cumsum_fwd(dt, rate, chunk, starts, bias, dt_softplus=True)
