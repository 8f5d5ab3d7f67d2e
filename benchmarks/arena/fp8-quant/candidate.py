from tasks.triton2flydsl.aiter.dynamic_quant_fp8.dynamic_quant_fp8 import dynamic_per_token_quant_fp8_i8


def run(quantized, scales, x):
    dynamic_per_token_quant_fp8_i8(quantized, x, scales)
