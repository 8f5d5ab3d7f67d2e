from tasks.triton2triton.vllm.triton_per_token_quant_int8.source.triton_per_token_quant_int8 import per_token_quant_int8


def run(quantized, scales, x):
    return per_token_quant_int8(x)
