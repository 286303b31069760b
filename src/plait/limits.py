"""Limits on users' input. Anything larger is refused before it has cost time or memory."""

SETTINGS_BYTES = 2**20
"""The size of a recipe, or of another trainer's config."""
SETTINGS_VALUES = 100_000
"""The number of values in such a file. A value counts each time that a YAML alias refers to it."""
ROW_CHARACTERS = 16 * 2**20
"""The size of one row of data."""
ROW_VALUES = 2**22
"""The number of values or cells in a row. It is enough for the ids, labels and mask of a million tokens."""
SAMPLE_PROMPTS = 256
"""How many of `train.sample_prompts` are completed. A longer file is read no further."""
BLOCK_TOKENS = 2**20
"""The length of a block of text, unless the model has more positions."""
DEPTH = 100
"""How deep lists and mappings may be nested, in settings and in rows."""
IMAGE_PIXELS = 2**26
"""The pixels of one picture: 8,192 by 8,192, or a 64-megapixel photo. Decoding takes up to 12 bytes for each."""
IMAGE_BYTES = 256 * 2**20
"""The size of a picture's file."""
ROW_IMAGE_BYTES = 64 * 2**20
"""The size of the pictures that a row holds itself, as bytes or data URIs, on top of `ROW_CHARACTERS`."""
