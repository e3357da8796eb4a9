"""Turns a user's files into samples, and gives a verdict (the reason) for each sample that is left out.

`detect` finds out which of the `layouts` an input has. The layout reads `tables` or `captions` into entries (one for
each listed clip or prompt), and `file_lookup` finds their files. `samples` then cuts the entries into samples.
`prompts` reads the prompt files that validation and generation use.
"""
