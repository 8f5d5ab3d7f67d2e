from tasks.triton2triton.vllm.triton_merge_attn_states.source.triton_merge_attn_states import merge_attn_states


def run(merged, merged_lse, prefix, prefix_lse, suffix, suffix_lse):
    merge_attn_states(merged, prefix, prefix_lse, suffix, suffix_lse, merged_lse)
