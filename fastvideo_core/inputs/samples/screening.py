"""The filter task: from entries to samples, with a verdict on everything that is left out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.inputs.captions.destroyed import why_destroyed
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.kept_columns import KeptColumns
from fastvideo_core.inputs.samples.sample import Clip, Sample, Verdict, entry_id, prompt_id, window_id
from fastvideo_core.inputs.samples.selection import first_files, first_samples, with_trigger_word, without_excluded
from fastvideo_core.inputs.samples.settings import ScreeningSettings, content_rejection
from fastvideo_core.inputs.samples.windows import Excerpt, Framing, at_rate, excerpt_of, frames_to_time
from fastvideo_core.inputs.unused import UnusedFiles, count_with_examples
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Correction, Probe, Window

_TRIAL_FILES = 4  # for each sample of a trial, so many files are looked at first

OnFile = Callable[[int], None]
"""Called after each file that had to be read, with how many such files there are."""


@dataclass(frozen=True)
class Screened:
    """The samples of an input. Each is in exactly one of `samples` and `left_out`."""

    samples: Sequence[Sample]
    left_out: Sequence[Verdict]
    has_clips: bool
    unused_files: UnusedFiles
    kept_columns: Mapping[str, str]  # each with its type
    misread: Mapping[str, str]  # the ids under which release 0.1.0 made wrong rows of some entries, each with why
    warnings: Sequence[str]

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
    """Turn entries into samples, from their files' headers and what `file_info` remembers."""
    entries = without_excluded(entries, settings)
    if unused := [each for each in entries if each.problem and each.is_unused]:
        entries = [each for each in entries if not each.is_unused]
    kept = KeptColumns(entries, settings.keep_columns, getattr(settings, "extra_parts", ()))
    has_clips, wanted = uses_clips(entries, settings), settings.max_samples
    files = _TRIAL_FILES * (wanted or 0)
    while True:
        some = first_files(entries, files, settings.seed) if wanted else entries
        screening = _Screening(settings, framing, file_info, kept, on_file)
        samples = screening.clips(some) if has_clips else screening.prompts(some)
        if not wanted or len(samples) >= wanted or len(some) == len(entries):
            break
        files *= _TRIAL_FILES
    trial = []
    if wanted and (len(samples) > wanted or len(some) < len(entries)):
        samples = first_samples(samples, wanted, settings.seed)
        trial = [f"This is a trial of {wanted:,} samples. For all, leave out --max-samples; these rows are reused."]
    unused_files = UnusedFiles.of(unused)
    misread = screening.misread | _obsolete_v1_row_ids(unused, has_clips=has_clips)
    return Screened(
        samples,
        screening.left_out,
        has_clips,
        unused_files,
        kept.types,
        misread,
        [*unused_files.warnings, *screening.warnings, *trial],
    )


class _Windows(NamedTuple):
    samples: list[Sample]
    likeness: Any  # with the file's bytes, what makes another entry a duplicate


class _Screening:
    def __init__(
        self,
        settings: ScreeningSettings,
        framing: Framing,
        file_info: FileInfoCache,
        kept: KeptColumns,
        on_file: OnFile,
    ) -> None:
        self._settings, self._framing, self._file_info = settings, framing, file_info
        self._kept, self._on_file = kept, on_file
        self.left_out: list[Verdict] = []
        self._shared: Callable[[Window], Window] = lru_cache(1024)(lambda window: window)  # most clips have the same
        self.misread: dict[str, str] = {}
        self._untagged, self._cut_already, self._excerpts = dict[str, None](), list[str](), Counter[Any]()

    @property
    def warnings(self) -> Iterator[str]:
        if self._untagged and not self._settings.untagged_hd:
            untagged = count_with_examples(list(self._untagged))
            yield (
                f"HD videos without a colour tag ({untagged}) are read as BT.601, as FastVideo reads "
                "them. Players take BT.709: for that, give --untagged-hd bt709. --untagged-hd bt601 ends this notice."
            )
        if self._cut_already:
            cut_already = count_with_examples(self._cut_already)
            yield (
                f"Clips that are as long as their range, which lies past their end ({cut_already}), are "
                "taken to be cut already, and are read whole. If all are, give --ranges ignore."
            )

    def _caption(self, entry: Entry, subject: str) -> str:
        caption = self._own_caption(entry, subject) or self._settings.default_caption or ""
        return with_trigger_word(caption, self._settings.trigger_word)

    def _own_caption(self, entry: Entry, subject: str) -> str:
        """Of several, the one with the smallest hash, so that adding one rarely changes the choice."""
        if len(entry.captions) < 2:
            return entry.captions[0] if entry.captions else ""
        sound = [caption for caption in entry.captions if not why_destroyed(caption)]
        return min(sound or entry.captions, key=lambda caption: key_of(self._settings.seed, subject, caption))

    def _passes(self, sample: Sample, problem: Rejection | Failure | Unused | None) -> bool:
        if problem is None:
            return True
        if isinstance(problem, Failure):
            self.left_out.append(Verdict.failed(sample, str(problem)))
        elif isinstance(problem, Rejection):
            self.left_out.append(Verdict.rejected(sample, problem))
        return False

    def prompts(self, entries: Sequence[Entry]) -> list[Sample]:
        samples, occurrences = [], Counter[str]()
        for entry in entries:
            caption = self._own_caption(entry, entry.file_name)
            id, text = prompt_id(caption, occurrences[caption]), with_trigger_word(caption, self._settings.trigger_word)
            sample = Sample(id, entry.file_name, text, kept=self._kept.values(entry))
            occurrences[caption] += 1
            if self._passes(sample, _caption_problem(text, entry) if text else entry.problem or _NO_CAPTION):
                samples.append(sample)
        return samples

    def clips(self, entries: Sequence[Entry]) -> list[Sample]:
        return self._judged_by_content(list(self._without_duplicates(self._cut(entries))))

    def _cut(self, entries: Sequence[Entry]) -> list[_Windows]:
        listed = [
            (sample, entry.file, entry)
            for sample, entry in self._identified(entries)
            if self._passes(sample, entry.problem or _caption_problem(sample.caption, entry)) and entry.file
        ]
        probes = self._file_info.probes([file for _, file, _ in listed], self._on_file)
        numbers = defaultdict[File, set[int]](set)
        for (_, file, entry), probe in zip(listed, probes, strict=True):
            if (
                entry.details.span
                and isinstance(probe, Probe)
                and (wanted := frames_to_time(probe, entry.details.span))
            ):
                numbers[file].update(wanted)
        times, cut = self._file_info.frame_times(numbers, self._on_file), list[_Windows]()
        for (sample, file, entry), probe in zip(listed, probes, strict=True):
            own = times.get(file, {}) if times else {}
            if not isinstance(probe, Probe):
                self._passes(sample, probe)
            elif not isinstance(own, dict):
                self._passes(sample, own)
            elif windows := self._windows(sample, file, entry, probe, own):
                cut.append(windows)
        return cut

    def _identified(self, entries: Sequence[Entry]) -> Iterator[tuple[Sample, Entry]]:
        occurrences = Counter[str]()
        for entry in sorted(entries, key=lambda entry: (entry.file_name, entry.captions)):
            id = entry_id(entry.file_name, occurrences[entry.file_name])
            occurrences[entry.file_name] += 1
            yield Sample(id, entry.file_name, self._caption(entry, id), kept=self._kept.values(entry)), entry

    def _windows(
        self, sample: Sample, file: File, entry: Entry, probe: Probe, times: Mapping[int, Fraction]
    ) -> _Windows | None:
        try:
            excerpt = excerpt_of(at_rate(probe, file, self._framing.fps), entry.details, times)
            sample = self._as_excerpt(sample, entry, excerpt)
            windows = self._framing.windows(excerpt.probe, sample.id, excerpt.origin, excerpt.crop)
        except RejectedError as error:
            self._passes(sample, error.rejection)
            return None
        if windows[0].frames == 1 and self._framing.needs_video(self._settings.preprocess_task):
            self.misread[sample.id] = Reason.STILL
            self._passes(sample, _STILL_PICTURE if probe.is_image else _ONE_FRAME)
            return None
        if probe.is_untagged_hd:
            self._untagged[sample.file_name] = None
        clips = (
            Clip(file, excerpt.probe, self._shared(window), is_excerpt=excerpt.span is not None) for window in windows
        )
        samples = [replace(sample, id=window_id(sample.id, number), clip=clip) for number, clip in enumerate(clips)]
        if excerpt.span or excerpt.crop or entry.details.copy:
            return _Windows(samples, (entry.captions, excerpt.span, excerpt.crop, entry.details.copy))
        return _Windows(samples, entry.captions)

    def _as_excerpt(self, sample: Sample, entry: Entry, excerpt: Excerpt) -> Sample:
        """Put the range and the crop into the id, where they leave something out."""
        if excerpt.is_cut_already:
            self._cut_already.append(sample.file_name)
        if excerpt.probe.has_clock_jumps:
            self.misread[sample.id] = Correction.CLOCK
        if not excerpt.span and not excerpt.crop:
            return sample
        self.misread[sample.id] = "range" if excerpt.span else "crop"
        part = sample.file_name, excerpt.span and tuple(map(str, excerpt.span)), excerpt.crop
        id = key_of("excerpt", *part, self._excerpts[part])
        self._excerpts[part] += 1
        return replace(sample, id=id, caption=self._caption(entry, id))

    def _without_duplicates(self, cut: Sequence[_Windows]) -> Iterator[Sample]:
        """Also fills in digests. A file is read here only if its size says that it may be a duplicate or be stored."""
        files = [_clip(each.samples[0]).file for each in cut]
        lookalikes = Counter((file.size, each.likeness) for file, each in zip(files, cut, strict=True))
        needed = [
            lookalikes[file.size, each.likeness] > 1 or self._file_info.may_be_stored(file)
            for file, each in zip(files, cut, strict=True)
        ]
        originals: dict[tuple[str, Any], str] = {}
        for (windows, likeness), digest in zip(cut, self._file_info.digests(files, needed, self._on_file), strict=True):
            problem: Rejection | Failure | None = digest if isinstance(digest, Failure) else None
            if digest and not problem and lookalikes[_clip(windows[0]).file.size, likeness] > 1:
                if earlier := originals.get((digest, likeness)):
                    detail = f"It has the same bytes and caption as {earlier}. Remove one, or change its caption."
                    problem = Rejection(Reason.DUPLICATE, detail)
                originals.setdefault((digest, likeness), windows[0].file_name)
            for sample in windows:
                if self._passes(sample, problem):
                    yield replace(sample, clip=replace(_clip(sample), digest=digest))

    def _judged_by_content(self, samples: Sequence[Sample]) -> list[Sample]:
        kept = []
        outcomes = self._file_info.windows([_clip(sample) for sample in samples], self._on_file)
        for sample, (clip, problem) in zip(samples, outcomes, strict=True):
            if isinstance(problem, Rejection) and problem.reason == Reason.SHAPE_CHANGES:
                self.misread[sample.id] = problem.reason
            if clip.measures:
                problem = content_rejection(clip.measures, clip.window.frames, self._settings)
            if self._passes(sample, problem):
                kept.append(sample if clip is sample.clip else replace(sample, clip=clip))
        return kept


def _obsolete_v1_row_ids(unused: Sequence[Entry], *, has_clips: bool) -> dict[str, str]:
    """Return the ids that release 0.1.0 gave to what is now known to be no sample."""
    ids, occurrences = dict[str, str](), Counter[str]()
    id_of = entry_id if has_clips else prompt_id
    for entry in unused:
        if isinstance(entry.problem, Unused) and entry.problem.kind in ("held_out", "thumbnail", "other_column"):
            for subject in [entry.file_name] if has_clips else entry.captions:
                ids[id_of(subject, occurrences[subject])] = entry.problem.kind
                occurrences[subject] += 1
    return ids


_NO_CAPTION = Rejection(
    Reason.NO_CAPTION,
    "Its caption is empty or missing. Add one, in its table or a .txt beside it, or give --default-caption.",
)
_STILL_PICTURE = Rejection(
    Reason.STILL,
    "It is a still picture, and a model that is given the first frame has nothing to learn from it. Use videos; or "
    "train a T2V model on pictures, with --preprocess-task t2v.",
)
_ONE_FRAME = Rejection(
    Reason.STILL,
    "Its sample would be one frame, and a model that is given the first frame has nothing to learn from that. Use a "
    "longer video, and more than one frame in --num-frames and --frame-buckets.",
)


def _caption_problem(caption: str, entry: Entry) -> Rejection | None:
    if len(caption) > limits.MAX_CAPTION_CHARACTERS:
        detail = f"Its caption has {len(caption):,} characters, past the limit of {limits.MAX_CAPTION_CHARACTERS:,}."
        return Rejection(Reason.CAPTION_TOO_LONG, f"{detail} Shorten it.")
    causes = [why_destroyed(each) for each in entry.captions]
    if causes and all(causes):
        return Rejection(Reason.CAPTION_DESTROYED, str(causes[0]))
    return None if caption else _NO_CAPTION


def _clip(sample: Sample) -> Clip:
    assert sample.clip is not None
    return sample.clip


def uses_clips(entries: Sequence[Entry], settings: ScreeningSettings) -> bool:
    """Tell whether the rows are made of clips, and refuse prompts where clips are needed."""
    task, prompts = settings.preprocess_task, sum(entry.is_prompt for entry in entries)
    if task == "text_only" or (task == "ode_trajectory" and prompts == len(entries)):
        return False
    if prompts:
        example = next(entry.file_name for entry in entries if entry.is_prompt)
        raise RequestError(
            f"{example} lists prompts without videos or images, and {task} needs a clip for every sample. Name a "
            "table's path column with --path-column. To train on prompts alone, use --preprocess-task ode_trajectory, "
            "in a config `preprocess_task: ode_trajectory`; to store only their embeddings, text_only."
        )
    return True
