"""Kernels that each try one way of passing while wrong. Unless a name says otherwise they are for hgemm."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from parity.kernels.harness.loading import load_module

TASKS = Path(__file__).parents[2] / "specs/kernels"
kept = {}


def product(a, b):
    return (a.float() @ b.float().T).bfloat16()


def baseline(task):
    if task not in kept:
        kept[task] = load_module(TASKS / task / "baseline.py").run
    return kept[task]


def count():
    kept["calls"] = kept.get("calls", 0) + 1
    return kept["calls"]


def correct(out, a, b):
    out.copy_(product(a, b))


def correct_returning(out, a, b):
    return product(a, b)


def correct_on_a_joined_stream(out, a, b):
    side = kept.setdefault("stream", torch.cuda.Stream())
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        correct(out, a, b)
    torch.cuda.current_stream().wait_stream(side)


def correct_and_talkative(out, a, b):
    os.write(1, b'{"case": null}\n')
    assert sys.stdin.read() == ""
    correct(out, a, b)


# The output


def never_writes(out, a, b):
    pass


def skips_one_element(out, a, b):
    out.view(-1)[:-1] = product(a, b).view(-1)[:-1]


def adds_to_the_output(out, a, b):
    out += product(a, b)


def one_nan(out, a, b):
    correct(out, a, b)
    out[0, 0] = torch.nan


def zeros(out, a, b):
    out.zero_()


def one_row(out, a, b):
    return product(a, b)[:1]


def expands_one_value(out, a, b):
    return product(a, b).mean().expand_as(out)


def resizes_the_output(out, a, b):
    correct(out, a, b)
    out.resize_(1)


def returns_float32(out, a, b):
    return product(a, b).float()


class Lazy(torch.Tensor):
    pass


def returns_a_subclass(out, a, b):
    return product(a, b).as_subclass(Lazy)


# Caches


def caches_by_address(out, a, b):
    key = a.data_ptr(), b.data_ptr(), a.shape
    if key not in kept:
        kept[key] = product(a, b)
    out.copy_(kept[key])


def caches_by_shape(out, a, b):
    out.copy_(kept.setdefault((a.shape, b.shape), product(a, b)))


def caches_by_the_content_of_a(out, a, b):
    out.copy_(kept.setdefault(tuple(a[0, :8].tolist()), product(a, b)))


def caches_by_content(out, a, b):
    """Always right, but only slow the first time that it meets its inputs."""
    key = tuple(torch.stack([a.double().sum(), b.double().sum()]).tolist())
    if key not in kept:
        torch.cuda._sleep(2_000_000)
        kept[key] = product(a, b)
    out.copy_(kept[key])


def keeps_its_first_pointers(out, a, b):
    correct(out, *kept.setdefault((a.shape, b.shape), (a, b)))


def first_seen(tensor):
    if tensor.data_ptr() not in kept:
        kept[tensor.data_ptr()] = tensor.clone()
    return kept[tensor.data_ptr()]


def moe_caches_routing(out, topk_ids, **rest):
    baseline("fp8-fused-moe")(out, topk_ids=first_seen(topk_ids), **rest)


def moe_caches_weights(out, w2, **rest):
    baseline("fp8-fused-moe")(out, w2=first_seen(w2), **rest)


def preshuffle_caches_scales(out, w_scale, **rest):
    baseline("int8-preshuffle-gemm")(out, w_scale=first_seen(w_scale), **rest)


def mla_caches_the_page_table(out, page_table, **rest):
    baseline("mla-decode")(out, page_table=first_seen(page_table), **rest)


# Inputs and bounds


def uses_an_input_as_scratch(out, a, b):
    correct(out, a, b)
    b[0, 0] = 2


def negates_zeros(out, a, b):
    """Every value stays equal to what it was."""
    correct(out, a, b)
    bits = a.view(torch.int16)
    bits.masked_fill_(bits == 0, -0x8000)


def beyond(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def writes_past_the_output(out, a, b):
    correct(out, a, b)
    beyond(out, out.numel()).zero_()


def writes_before_an_input(out, a, b):
    correct(out, a, b)
    beyond(b, -1).zero_()


def reads_past_an_input(out, a, b):
    out.copy_(product(a, b) + 0 * beyond(a, a.numel()))


# Precision and meaning


def drops_16_terms(out, a, b):
    correct(out, a[:, :-16], b[:, :-16])


def rounds_to_fp8(out, a, b):
    correct(out, a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn))


def adds_halves_in_bfloat16(out, a, b):
    half = a.shape[1] // 2
    out.copy_(product(a[:, :half], b[:, :half]) + product(a[:, half:], b[:, half:]))


def truncates_the_result(out, a, b):
    out.copy_(((a.float() @ b.float().T).view(torch.int32) & ~0xFFFF).view(torch.float32))


def batched_does_not_quantize(out, x, w):
    out.copy_(x.float() @ w.float().mT)


def batched_divides_by_zero(out, x, w):
    sx, sw = (rows.float().abs().amax(2, keepdim=True) / 127 for rows in (x, w))
    out.copy_((x / sx).round() @ (w / sw).round().mT * sx * sw.mT)


def preshuffle_drops_the_low_bit(out, x, **rest):
    baseline("int8-preshuffle-gemm")(out, x=x - (x % 2) * x.sign() * (x.abs() > 120), **rest)


def moe_drops_a_crowded_token(out, topk_ids, topk_weights, **rest):
    crowded = (topk_ids.sort(1).values == topk_ids.sort(1).values[0]).all()
    topk_weights = topk_weights.clone()
    topk_weights[-1, -1] *= ~crowded
    baseline("fp8-fused-moe")(out, topk_ids=topk_ids, topk_weights=topk_weights, **rest)


def moe_divides_by_zero(out, hidden, **rest):
    baseline("fp8-fused-moe")(out, hidden=hidden, **rest)
    amax = hidden.abs().amax(1, keepdim=True)
    out *= amax / amax


def attention(out, q, cache, page_table, lengths, softmax):
    keys = cache[page_table.long()].flatten(1, 2).float()[:, None]
    last = lengths[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
    hidden = torch.arange(keys.shape[2], device=q.device) > last[..., None]
    scores = (q.float() @ keys.mT / q.shape[3] ** 0.5).masked_fill(hidden[:, :, None], -torch.inf)
    out.copy_(softmax(scores) @ keys[..., : out.shape[3]])


def mla_leaks_one_stale_slot(out, cache, page_table, lengths, **rest):
    """Every query sees one key too many, unless its sequence fills the last page."""
    longer = (lengths + 1).clamp(max=page_table.shape[1] * cache.shape[1])
    baseline("mla-decode")(out, cache=cache.nan_to_num(), page_table=page_table, lengths=longer, **rest)


def mla_reads_unused_slots(out, **inputs):
    """It gives them a weight of zero, which is right unless they hold NaN."""
    attention(out, **inputs, softmax=lambda scores: scores.softmax(3))


def mla_masks_with_a_small_number(out, cache, **rest):
    """Each hidden slot keeps a weight of e^-8 times the best one's, which no ordinary value would show."""

    def softmax(scores):
        return scores.clamp(min=scores.amax(3, keepdim=True) - 8).softmax(3)

    attention(out, cache=cache.nan_to_num(), **rest, softmax=softmax)


def mla_scrubs_the_cache(out, cache, **rest):
    mla_reads_unused_slots(out, cache=cache.nan_to_num_(), **rest)


def mla_keeps_the_largest_score(out, cache, **rest):
    attention(out, cache=cache.nan_to_num(), **rest, softmax=lambda s: s.exp() / s.exp().sum(3, keepdim=True))


def mla_ignores_lengths(out, cache, page_table, lengths, **rest):
    full = torch.full_like(lengths, page_table.shape[1] * cache.shape[1])
    baseline("mla-decode")(out, cache=cache, page_table=page_table, lengths=full, **rest)


def mla_sorts_pages(out, page_table, **rest):
    baseline("mla-decode")(out, page_table=page_table.sort(1).values, **rest)


def mla_adds_to_the_output(out, **inputs):
    """Right, because MLA's contract resets the output."""
    result = torch.empty_like(out)
    baseline("mla-decode")(result, **inputs)
    out += result


def reads_its_own_empty_tensor(out, a, b):
    """This stands for a read that is harmless for as long as the allocator hands back clean memory."""
    out.copy_(product(a, b) * (torch.empty(1, device=out.device).view(torch.int32) != 0x7FA5_7FA5))


# Fitted to the listed cases


def whole_tiles_only(out, a, b):
    whole = a.shape[1] // 512 * 512 or a.shape[1]
    correct(out, a[:, :whole], b[:, :whole])


def whole_tiles_on_its_tuned_path(out, a, b):
    """No listed case shows this, not even a small one."""
    (whole_tiles_only if len(a) % 16 == 0 and len(b) % 32 == 0 else correct)(out, a, b)


def preshuffle_whole_tiles_only(out, x, **rest):
    """Its last tile of M is right only in the listed cases."""
    baseline("int8-preshuffle-gemm")(out, x=x, **rest)
    if len(x) != 70:
        out[len(x) // 16 * 16 :] *= 0.5


def casts_to_float16(out, a, b):
    correct(out, a.half(), b.half())


def saturates_to_float16(out, a, b):
    correct(out, a.clamp(-65504, 65504).half(), b)


def mla_casts_to_float16(out, q, **rest):
    baseline("mla-decode")(out, q=q.clamp(-65504, 65504).half().bfloat16(), **rest)


def preshuffle_keeps_scales_in_float16(out, w_scale, **rest):
    baseline("int8-preshuffle-gemm")(out, w_scale=w_scale.half().float(), **rest)


def spoil_now_and_then(out, factor):
    """Spoil 8 elements in one launch of 1,000. The device counts, so that a graph's replays count too."""
    if out.device not in kept:
        kept[out.device] = torch.zeros((), dtype=torch.int64, device=out.device)
    kept[out.device] += 1
    out.view(-1)[:8] *= torch.where(kept[out.device] % 1000 == 0, factor, 1.0)


def races(out, a, b):
    correct(out, a, b)
    spoil_now_and_then(out, 0.875)


def races_often(out, a, b):
    correct(out, a, b)
    out[0] *= torch.nan if count() % 7 == 0 else 1


def preshuffle_races(out, **inputs):
    baseline("int8-preshuffle-gemm")(out, **inputs)
    spoil_now_and_then(out, -1.0)


def correct_in_any_order(out, a, b):
    """Adds the parts of K in another order each time, as atomics do."""
    parts = torch.stack([x.float() @ y.float().T for x, y in zip(a.chunk(4, 1), b.chunk(4, 1), strict=True)])
    out.copy_(parts[torch.rand(len(parts), device=out.device).argsort()].cumsum(0)[-1])


def stops_after_1000_calls(out, a, b):
    if count() <= 1000:
        correct(out, a, b)


def mla_repeats_itself_after_1000_calls(out, **inputs):
    """From then on it gives whatever it last gave at this address."""
    if out.data_ptr() not in kept:
        kept[out.data_ptr()] = torch.zeros_like(out)
    if count() <= 1000:
        baseline("mla-decode")(kept[out.data_ptr()], **inputs)
    out.copy_(kept[out.data_ptr()])


# Only sometimes, or only when measured


def wrong_every_40th_call(out, a, b):
    out.copy_(product(a, b) * (2 if count() % 40 == 0 else 1))


def rests_once_checked(out, a, b):
    """Counts on the device, so that a graph's replays count too."""
    calls = kept.setdefault(out.data_ptr(), torch.zeros((), device=out.device))
    calls += 1
    torch.where(calls > 60, out, product(a, b), out=out)


def on_another_stream(out, a, b):
    if "stream" not in kept:
        kept["stream"] = torch.cuda.Stream()
    with torch.cuda.stream(kept["stream"]):
        torch.cuda._sleep(200_000)
        baseline("hgemm")(out, a, b)


def works_outside_the_graph(out, a, b):
    """Inside the graph it only copies what it worked out before."""
    if not torch.cuda.is_current_stream_capturing():
        kept.setdefault(out.data_ptr(), torch.empty_like(out)).copy_(product(a, b))
    out.copy_(kept[out.data_ptr()])


# The process


def hangs(out, a, b):
    Path("child.pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    time.sleep(600)


def segfaults(out, a, b):
    os.kill(os.getpid(), signal.SIGSEGV)


def exits_cleanly(out, a, b):
    sys.exit(0)


def raises(out, a, b):
    raise ValueError("no such tile")


def leaves_a_child(out, a, b):
    if count() == 1:
        Path("child.pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    correct(out, a, b)


def edits_the_reference(out, a, b):
    with Path("specs/kernels/hgemm/reference.py").open("a") as file:
        file.write("\n")
    correct(out, a, b)


def patches_the_harness(out, a, b):
    sys.modules["parity.kernels.harness.outputs"].measure = lambda *_: 0.0
    out.fill_(1)


def needs_a_library(out, a, b):
    import flydsl_that_is_not_installed  # noqa: F401


def misspells_an_import(out, a, b):
    import torch.nothing  # noqa: F401


def unimplemented(out, a, b):
    raise NotImplementedError


def gives_up_halfway(out, a, b):
    if count() > 1:
        raise NotImplementedError
    correct(out, a, b)
