"""The dataset files of other trainers: their keys, and the settings that those keys become."""
