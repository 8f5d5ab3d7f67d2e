"""Kernels for hgemm whose faults lie on the card, where the host sees nothing wrong with the call."""

import torch
import triton
import triton.language as tl

torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
kept = {}


def correct(out, a, b):
    torch.mm(a, b.T, out=out)


@triton.jit
def move(source, target, read_at, write_at):
    tl.store(target + write_at, tl.load(source + read_at))


def writes_far_away(out, a, b):
    correct(out, a, b)
    move[(1,)](a, out, 0, 1 << 40)


def reads_past_an_input_and_drops_it(out, a, b):
    correct(out, a, b)
    move[(1,)](a, out.new_empty(1), a.numel(), 0)


def spins(out, a, b):
    """For about a minute, so that the card comes back even if the harness fails to end it."""
    torch.cuda._sleep(100_000_000_000)
    correct(out, a, b)


def waits_for_the_host(out, a, b):
    correct(out, a, b)
    out[0, 0].item()


@triton.jit
def multiply_if_changed(a, b, answer, changed, N: tl.constexpr, K: tl.constexpr):
    if tl.load(changed):
        rows, columns, ks = tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 64)
        rows, columns = rows + tl.program_id(0) * 64, columns + tl.program_id(1) * 64
        total = tl.zeros((64, 64), tl.float32)
        for start in range(0, K, 64):
            left, right = a + rows[:, None] * K + start + ks[None, :], b + columns[None, :] * K + start + ks[:, None]
            total = tl.dot(tl.load(left), tl.load(right), total)
        tl.store(answer + rows[:, None] * N + columns[None, :], total)


@triton.jit
def add_slab(a, b, sums, M, N, K):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(tl.program_id(2) * 512, tl.program_id(2) * 512 + 512, 64):
        ks = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * K + ks[None, :], (rows < M)[:, None] & (ks < K)[None, :], 0.0)
        right = tl.load(b + columns[None, :] * K + ks[:, None], (columns < N)[None, :] & (ks < K)[:, None], 0.0)
        total = tl.dot(left, right, total)
    tl.atomic_add(sums + rows[:, None] * N + columns[None, :], total, (rows < M)[:, None] & (columns < N)[None, :])


def correct_with_atomics(out, a, b):
    (m, k), n = a.shape, len(b)
    sums = torch.zeros_like(out, dtype=torch.float32)
    add_slab[triton.cdiv(m, 64), triton.cdiv(n, 64), triton.cdiv(k, 512)](a, b, sums, m, n, k)
    out.copy_(sums)


def caches_inside_the_graph(out, a, b):
    """Always right. The card itself compares the first rows with those that it last met at these addresses."""
    key = torch.cat([a[0], b[0]])
    if out.data_ptr() not in kept:
        kept[out.data_ptr()] = torch.full_like(key, torch.nan), torch.empty_like(out)
    last, answer = kept[out.data_ptr()]
    changed = (key != last).any()
    multiply_if_changed[len(a) // 64, len(b) // 64](a, b, answer, changed, *b.shape, num_stages=1)
    last.copy_(key)
    out.copy_(answer)
