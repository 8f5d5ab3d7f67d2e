"""Every number that the judge was tuned with, and its reason. "The noise" is the reference's own rounding error."""

FALSE_ALARMS = 0.001
"""The budget: the most that a run of a correct engine may fail by chance. Every statistical limit follows from it."""

# What a correct engine's error looks like.
LOUDEST = 1.1
"""An engine that rounds at other places than the reference does may have this multiple of its noise throughout."""
TAILS = (4, 30)
"""Errors follow Student's t, with the degrees of freedom that the reference's own show, kept within this range."""
SHARED = 0.5
"""A prompt's positions share its cache, so they correlate by this over the degrees of freedom."""
SHRINK = 0.25
"""A position's noise rests on a few runs, so this share of its variance is taken from the mean over all positions."""
BURST = 3
"""An error over this multiple of the noise is a burst. An engine may have bursts as often as the reference does."""
LEAST_VARIANCE = 0.005
"""A certain token's log-probability hardly moves, so it is given this share of the variance of a logit."""
QUIET_ROOM = 2
"""An engine's tokens are held to this multiple of the noise that its own log-probabilities show, if that is less."""
UNLISTED = 3
"""Together, the tokens outside the oracle's list win as often as this many copies of its last one."""
LEAST_LEAN = 0.04
"""A value that is rounded once and used everywhere, such as a weight, leans any engine toward a fingerprint.

This share of the noise is the least standard deviation of that lean. The reference's own runs may show more.
"""
OWN_LEAN = 0.4
"""The same standard deviation is at least this share of the reference's own lean toward that very fingerprint."""
FLOAT16_SUM = (160, 12)
"""Attention that is summed in float16 multiplies the noise by the length over the first, up to the second.

llama.cpp's flash attention needs all of that at 2,000 tokens where attention is flat, and half on a trained model.
"""

# Mixtures of experts.
FLIP_ROOM = 2.5
"""An engine may flip another tie than the capture did, with up to this multiple of the effect."""
DISTURBED = 0.2
"""The share of the positions that an earlier token's flip disturbs. Within a prompt, they correlate by as much."""
FLIP_CUT = 1.6
"""In a sum of errors, one that a flip explains counts as this multiple of the noise, so that it hides no other."""

# Where a fault is looked for, besides in single positions, prompts and cases.
STRETCH = 4
"""So many positions in a row."""
PAGE = 16
"""The smallest block of a paged KV cache. Its edges are too few to show in the whole case."""

# Limits in nats.
FLOAT32_DRIFT = 0.0003
"""Correct float32 engines stay well below this drift, and TF32 or a 16-bit cache goes well over it."""
FLOAT32_HEADROOM = 4
"""A model that is noisier in float32 may drift by this multiple of what the reference does."""
FROM_DRIFT = {"prompt_drift": 2.5, "stretch_drift": 4, "gap": 5, "fingerprint": 0.5}
"""The other limits as multiples of that on a case's drift. Fewer positions scatter more."""
DRIFT_PER_NOISE = 2
"""A limit on drift leaves this much room above the noise that it is meant to allow."""
NEAR_TIE = (0.1, 0.5)
"""A margin is called a near-tie up to the widest gap that rounding overturns, kept within this range of nats."""
ROUNDING_GAP = 6
"""Rounding seldom overturns a margin of more than this multiple of the noise."""

# What a pass needs, and what it says.
MOST_UNKNOWN = 0.25
"""A server that takes only text cannot show every token. It may hide this share of a case."""
LEAST_LOGPROBS = 0.25
"""A server skips the log-probabilities of partial characters. Below this share of a prompt, it is giving none."""
MARGIN = 1.5
"""A real fault rounds differently and is not quite linear, so a pass states this multiple of the size that shows."""
LINEAR_UP_TO = 0.64
"""The largest relative change for which a fingerprint is trusted. For theta it is the logarithm of 1.9."""
LINEAR_EPSILON = 9.0
"""The norms' epsilon is so small that its effect is linear up to ten times its value."""

# Replies that are judged from their transcripts.
ERROR_WIDTH = 0.6
"""The least standard deviation of the logarithm of an error's size. That of a whole reply's errors is 0.7 of it."""
REPLY_LEAN = 0.15
"""Over many tokens, rounding moves a token's log-probability by at most this share of the noise."""
UNSURE_CONTEXT = 0.1
"""The noise in nats where the context is not known exactly, as when text is tokenized anew or a prompt has a date."""
REUSED_DRAW = 14
"""A random number that an earlier reply has used may lead to any token that is up to so many nats from certain."""

# Suggesting limits for a dtype whose noise nobody has measured.
OPAQUE_DRIFT = 0.4
"""A gross fault is not linear and matches no fingerprint, so a drift as large as its own may be hiding one."""
BROKEN_AGREEMENT = 0.7
"""Quantized weights still choose this share of the oracle's tokens."""
SUSPECT_R = 0.5
"""Rounded weights correlate less than this with a rescaled block or with flatter logits."""
