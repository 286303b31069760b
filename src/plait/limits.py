"""How much of users' input plait reads. More is refused before it has cost time or memory."""

SETTINGS_BYTES = 2**20
"""Of a recipe, or another trainer's config."""
SETTINGS_VALUES = 100_000
"""In one of those. A value counts each time that an alias refers to it."""
ROW_CHARACTERS = 16 * 2**20
ROW_VALUES = 2**22
"""In a row's lists and mappings, or its cells: enough for the ids, labels and mask of a million tokens."""
BLOCK_TOKENS = 2**20
"""In a block of text, unless the model has more positions."""
DEPTH = 100
"""Of lists and mappings inside each other, in settings and in rows."""
