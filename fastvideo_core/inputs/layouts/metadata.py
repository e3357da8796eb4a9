"""Reads a folder with a table named metadata (.csv, .jsonl, ...) at any depth, as in a Hugging Face videofolder."""

import logging
import posixpath
from collections import Counter
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.captions.sidecars import Sidecars
from fastvideo_core.inputs.detect import read_each
from fastvideo_core.inputs.entry import Entry, Layout, LayoutInput
from fastvideo_core.inputs.tables.formats import TABLE_SUFFIXES
from fastvideo_core.inputs.tables.table import NoCaptionsError

log = logging.getLogger(__name__)

_NAMES = {f"metadata{suffix}" for suffix in TABLE_SUFFIXES}


def _read(source: LayoutInput) -> list[Entry] | None:
    tables = [name for name in source.files if posixpath.basename(name).lower() in _NAMES]
    if source.document or not tables:
        return None
    for subfolder, count in Counter(map(posixpath.dirname, tables)).items():
        if count > 1:
            names = " and ".join(name for name in tables if posixpath.dirname(name) == subfolder)
            raise RequestError(f"The input holds both {names}. Give the one that you mean as --input.")
    try:
        return read_each(replace(source, reader=replace(source.reader, guesses_captions=False)), tables)
    except NoCaptionsError as error:  # the table may only describe the dataset, or hold scores
        if not Sidecars(source.folder).has_captions:
            return read_each(source, tables)  # again, now allowed to guess the caption column
        log.warning("%s Using the caption files beside the clips instead.", error)
        return None


LAYOUT = Layout(_read, order=10)
