from tasks.triton2triton.vllm.triton_ranks.source.triton_ranks import compute_ranks


def run(ranks, logits, tokens):
    return compute_ranks(logits, tokens)
