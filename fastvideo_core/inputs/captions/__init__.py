"""Captions: finding their files, and recognising text that is no usable caption."""
