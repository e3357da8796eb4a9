"""The filter task: from entries to samples, with a verdict on everything that is left out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Measures
from fastvideo_core.samples.content import content_rejection
from fastvideo_core.samples.file_info import FileInfoCache
from fastvideo_core.samples.sample import Clip, Sample, Verdict
from fastvideo_core.samples.settings import ScreeningSettings
from fastvideo_core.samples.windows import Framing
from fastvideo_core.sources.entry import Entry

OnFile = Callable[[int], None]
"""Called after each file that had to be read, with how many such files there are."""


@dataclass(frozen=True)
class Screened:
    """The samples of an input. Each is in exactly one of `samples` and `left_out`."""

    samples: Sequence[Sample]
    left_out: Sequence[Verdict]
    has_clips: bool

    @property
    def inputs(self) -> int:
        return len(self.samples) + len(self.left_out)


def screen(
    entries: Sequence[Entry],
    settings: ScreeningSettings,
    framing: Framing,
    file_info: FileInfoCache,
    on_file: OnFile = lambda _: None,
) -> Screened:
    """Turn entries into samples, from their files' headers and what `file_info` remembers. Nothing is decoded."""
    screening, has_clips = (
        _Screening(settings, framing, file_info, on_file),
        _uses_clips(entries, settings.preprocess_task),
    )
    samples = screening.clips(entries) if has_clips else screening.prompts(entries)
    return Screened(samples, screening.left_out, has_clips)


class _Screening:
    def __init__(self, settings: ScreeningSettings, framing: Framing, facts: FileInfoCache, on_file: OnFile) -> None:
        self._settings, self._framing, self._facts, self._on_file = settings, framing, facts, on_file
        self.left_out: list[Verdict] = []

    def _caption(self, entry: Entry, subject: str) -> str:
        """Of several, the one with the smallest hash, so that adding one rarely changes the choice."""
        if len(entry.captions) < 2:
            return entry.captions[0] if entry.captions else ""
        return min(entry.captions, key=lambda caption: key_of(self._settings.seed, subject, caption))

    def _passes(self, sample: Sample, problem: Rejection | Failure | None) -> bool:
        if isinstance(problem, Failure):
            self.left_out.append(Verdict.failed(sample, str(problem)))
        elif problem:
            self.left_out.append(Verdict.rejected(sample, problem))
        return problem is None

    def prompts(self, entries: Sequence[Entry]) -> list[Sample]:
        samples, occurrences = [], Counter[str]()
        for entry in entries:
            caption = self._caption(entry, entry.file_name)
            sample = Sample(key_of("prompt", caption, occurrences[caption]), entry.file_name, caption)
            occurrences[caption] += 1
            if self._passes(sample, _caption_problem(caption) if caption else entry.problem or _NO_CAPTION):
                samples.append(sample)
        return samples

    def clips(self, entries: Sequence[Entry]) -> list[Sample]:
        listed = [
            (sample, entry.file, entry.captions)
            for sample, entry in self._identified(entries)
            if self._passes(sample, entry.problem or _caption_problem(sample.caption)) and entry.file
        ]
        cut: list[tuple[list[Sample], tuple[str, ...]]] = []
        probes = self._facts.probes([file for _, file, _ in listed], self._on_file)
        for (sample, file, captions), probe in zip(listed, probes, strict=True):
            try:
                if isinstance(probe, Rejection | Failure):
                    self._passes(sample, probe)
                    continue
                clips = [Clip(file, probe, window) for window in self._framing.windows(probe, sample.id)]
                ids = [sample.id, *(key_of(sample.id, number) for number in range(1, len(clips)))]
                cut.append(([replace(sample, id=id, clip=clip) for id, clip in zip(ids, clips, strict=True)], captions))
            except RejectedError as error:
                self._passes(sample, error.rejection)
        return self._judged_by_content(list(self._without_duplicates(cut)))

    def _identified(self, entries: Sequence[Entry]) -> Iterator[tuple[Sample, Entry]]:
        occurrences = Counter[str]()
        for entry in sorted(entries, key=lambda entry: (entry.file_name, entry.captions)):
            id = key_of("clip", entry.file_name, occurrences[entry.file_name])
            occurrences[entry.file_name] += 1
            yield Sample(id, entry.file_name, self._caption(entry, id)), entry

    def _without_duplicates(self, cut: Sequence[tuple[list[Sample], tuple[str, ...]]]) -> Iterator[Sample]:
        """Also fills in digests. A file is read here only if its size says that it may be a duplicate or be stored."""
        files = [_clip(windows[0]).file for windows, _ in cut]
        lookalikes = Counter((file.size, captions) for file, (_, captions) in zip(files, cut, strict=True))
        needed = [
            lookalikes[file.size, captions] > 1 or self._facts.may_be_stored(file)
            for file, (_, captions) in zip(files, cut, strict=True)
        ]
        originals: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
        for (windows, captions), digest in zip(cut, self._facts.digests(files, needed, self._on_file), strict=True):
            problem: Rejection | Failure | None = digest if isinstance(digest, Failure) else None
            if digest and not problem:
                if earlier := originals[digest, captions]:
                    detail = f"It has the same bytes and caption as {earlier[0]}. Remove one, or change its caption."
                    problem = Rejection(Reason.DUPLICATE, detail)
                earlier.append(windows[0].file_name)
            for sample in windows:
                if self._passes(sample, problem):
                    yield replace(sample, clip=replace(_clip(sample), digest=digest))

    def _judged_by_content(self, samples: Sequence[Sample]) -> list[Sample]:
        kept = []
        for sample, seen in zip(samples, self._facts.windows([_clip(sample) for sample in samples]), strict=True):
            clip = _clip(sample)
            measures = seen if isinstance(seen, Measures) else None
            problem = (
                content_rejection(seen, clip.window.frames, self._settings) if isinstance(seen, Measures) else seen
            )
            if self._passes(sample, problem):
                kept.append(replace(sample, clip=replace(clip, measures=measures)))
        return kept


_NO_CAPTION = Rejection(
    Reason.NO_CAPTION, "Its caption is empty or missing. Add one, in its table or a .txt beside it."
)


def _caption_problem(caption: str) -> Rejection | None:
    if len(caption) > limits.MAX_CAPTION_CHARACTERS:
        detail = f"Its caption has {len(caption):,} characters, past the limit of {limits.MAX_CAPTION_CHARACTERS:,}."
        return Rejection(Reason.CAPTION_TOO_LONG, f"{detail} Shorten it.")
    return None if caption else _NO_CAPTION


def _clip(sample: Sample) -> Clip:
    assert sample.clip is not None
    return sample.clip


def _uses_clips(entries: Sequence[Entry], task: str) -> bool:
    prompts = sum(entry.is_prompt for entry in entries)
    if task == "text_only" or (task == "ode_trajectory" and prompts == len(entries)):
        return False
    if prompts:
        example = next(entry.file_name for entry in entries if entry.is_prompt)
        raise RequestError(
            f"{example} lists prompts without videos or images, and {task} needs a clip for every sample. Name a "
            "table's path column with --path-column; for prompts alone, use --preprocess-task text_only."
        )
    return True
