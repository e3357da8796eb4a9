"""Bounds on what an input may cost. Each lies well above real use."""

MAX_FRAME_PIXELS = 16384 * 16384
MAX_CAPTION_CHARACTERS = 100_000
MAX_CAPTION_FILE_BYTES = 4 << 20

# A member of an archive may exceed one of these two, but not both.
MAX_MEMBER_EXPANSION = 1000
MEMBER_GRACE_BYTES = 64 << 20
MAX_ARCHIVE_MEMBERS = 10_000_000
