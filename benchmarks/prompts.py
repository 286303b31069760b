"""What plait and its peers share in the races of GRPO: the prompts, the reward and the sampling's settings."""

import zlib
from itertools import cycle, islice
from typing import Any

from benchmarks.workloads import Row

GROUP_SIZE, PROMPTS_A_STEP = 8, 4
LEARNING_RATE = 1e-6
"""So small that every contestant samples from about the same model."""

_SYSTEM = "You help the customers of a chandlery. Answer in one or two plain sentences, and say so if you don't know."
_QUESTIONS = (
    "I have 40 metres of rope and need lengths of 6 metres to moor some dinghies. How many lengths can I cut from it?",
    "My mooring line has chafed where it runs over the quay. Should I replace it, or can I cut the worn part out?",
    "Which knot would you use to tie a fender to a rail, if it must be moved often and with cold hands?",
    "A coil costs 18 pounds and a shackle costs 4. I want three coils and five shackles. What do I pay in all?",
    "The halyard on our boat stretches so much that the sail sags after an hour. What should we buy in its place?",
    "We left a nylon line in the sun for two summers, and it has gone stiff and pale. Is it still safe to use?",
    "Our club has 12 boats, and each needs two sheets of 9 metres. How many metres should the club order?",
    "What is the difference between a splice and a knot, and which of them weakens the rope less?",
)
"""They are model-written."""


def prompts(count: int) -> list[Row]:
    system = {"role": "system", "content": _SYSTEM}
    return [{"prompt": [system, {"role": "user", "content": own}]} for own in islice(cycle(_QUESTIONS), count)]


def checksum(completions: list[Any], **_: Any) -> list[float]:
    """A reward that takes no time, and that differs within every group, so that no group can be skipped."""
    return [zlib.crc32(messages[0]["content"].encode()) / 2**32 for messages in completions]
