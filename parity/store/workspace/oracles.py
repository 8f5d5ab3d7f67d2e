"""An oracle's arrays, to and from safetensors.

Noise is stored as the reference's raw errors, so that limits are worked out when judging and a better rule needs no
new capture.
"""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from parity.errors import BadInput, brief
from parity.store.host.files import sha256
from parity.store.records.codec import FORMAT, canonical
from parity.store.records.golden import Golden
from parity.store.records.oracle import Fingerprints, Oracle, Ties
from parity.store.records.row import Row, Suite
from parity.store.workspace.goldens import oracle_path, read_current, read_floats
from parity.store.workspace.tree import Tree


def pack(oracle: Oracle) -> tuple[Golden, bytes]:
    """Return the two files of a captured oracle: its JSON, and its arrays as safetensors."""
    notes: dict[str, Any] = {"format": FORMAT, "texts": oracle.candidate_texts}
    arrays: dict[str, Any] = {
        "top_ids": oracle.top_ids.astype("<i4"),
        "top_logprobs": oracle.top_logprobs.astype("<f4"),
    }
    for dtype, errors in oracle.noise.items():
        arrays[f"noise.{dtype}"] = errors.astype("<f4" if dtype == "float32" else "<f2")
    for dtype, ties in oracle.ties.items():
        arrays[f"ties.{dtype}"] = np.stack([ties.chances, ties.own, ties.earlier]).astype("<f4")
    if prints := oracle.fingerprints:
        # One byte a slope, scaled for each position, keeps a deep model's golden small.
        scales = np.abs(prints.slopes).max(axis=-1, keepdims=True).astype("<f4") / 127
        arrays["fingerprints.slopes"] = np.rint(prints.slopes / np.maximum(scales, 1e-30)).astype("i1")
        arrays["fingerprints.scales"] = scales
        arrays["fingerprints.positions"] = prints.positions.astype("<i4")
        notes["fingerprints"] = prints.names
    floats = safetensors.numpy.save(arrays, metadata={"parity": canonical(notes).decode()})
    return replace(oracle.golden, floats=sha256(floats)), floats


def unpack(golden: Golden, floats: bytes | None, where: str) -> Oracle:
    if floats is None:
        return Oracle(golden)
    try:
        arrays = safetensors.numpy.load(floats)
        header = json.loads(floats[8 : 8 + int.from_bytes(floats[:8], "little")])
        notes = json.loads(header["__metadata__"]["parity"])
        prints = None
        if "fingerprints" in notes:
            slopes = arrays["fingerprints.slopes"] * arrays["fingerprints.scales"]
            prints = Fingerprints(notes["fingerprints"], arrays["fingerprints.positions"], slopes)
        noise = {name.removeprefix("noise."): array for name, array in arrays.items() if name.startswith("noise.")}
        ties = {name.removeprefix("ties."): Ties(*array) for name, array in arrays.items() if name.startswith("ties.")}
        texts = {int(token): text for token, text in notes["texts"].items()}
        oracle = Oracle(golden, arrays["top_ids"], arrays["top_logprobs"], texts, noise, prints, ties)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"corrupt golden: the floats of {where} cannot be read ({brief(error)}).") from None
    if not _is_consistent(oracle):
        raise BadInput(f"corrupt golden: the arrays of {where} do not fit together. Restore it from git.")
    if oracle.spans[-1].stop != len(oracle.top_ids):
        raise BadInput(
            f"corrupt golden: {where} has {oracle.spans[-1].stop} tokens, but floats for {len(oracle.top_ids)}. "
            f"Restore it with `git checkout -- {where}`."
        )
    return oracle


def _is_consistent(oracle: Oracle) -> bool:
    shape, prints = oracle.top_ids.shape, oracle.fingerprints
    if len(shape) != 2 or oracle.top_logprobs.shape != shape:
        return False
    if any(errors.shape[1:] != shape for errors in oracle.noise.values()):
        return False
    if any(ties.chances.shape != shape[:1] for ties in oracle.ties.values()):
        return False
    return prints is None or prints.slopes.shape == (len(prints.names), len(prints.positions), shape[1])


def read_oracle(tree: Tree, row_name: str, row: Row, suite: Suite) -> Oracle:
    path = oracle_path(row_name)
    if not tree.has(path):
        raise BadInput(
            f"{path} is missing. Restore it from git or, for a new row, run `parity golden capture {row_name}`."
        )
    golden = read_current(tree, path, row_name, row, suite)
    held = sorted(prompt.case for prompt in golden.prompts)
    if held != sorted(case for case, prompts in suite.items() for _ in prompts):
        raise BadInput(f"corrupt golden: {path} does not hold the row's prompts. Restore it from git.")
    return unpack(golden, read_floats(tree, path, golden), path)
