"""From the files that a user brings to samples, with a verdict on each one that is left out.

`detect` finds out which of the `layouts` an input has. The layout reads its `tables` or `captions` into entries, whose
files `file_lookup` finds. `samples` then cuts the entries into samples. `prompts` reads files of prompts alone.
"""
