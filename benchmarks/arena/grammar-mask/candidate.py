from tasks.triton2triton.vllm.triton_apply_grammar_bitmask.source.triton_apply_grammar_bitmask import (
    apply_grammar_bitmask,
)


def run(logits, rows, words, vocabulary):
    apply_grammar_bitmask(logits, rows, words, vocabulary)
