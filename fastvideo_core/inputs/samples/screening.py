"""Turns entries into samples, and gives a verdict on each one that is left out.

A clip's caption is checked, its header is probed, it is cut into windows, and then duplicates are dropped. The content
filters (blank, static) use only cached measures here. A window that was never decoded is filtered later, by a worker.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.inputs.captions.destroyed import why_destroyed
from fastvideo_core.inputs.entry import Entry, Unused, UnusedFiles, count_with_examples
from fastvideo_core.inputs.samples import selection
from fastvideo_core.inputs.samples.controls import control_file_of, dataset_control_format
from fastvideo_core.inputs.samples.file_info import FileInfoCache, OnFile
from fastvideo_core.inputs.samples.folders import Treatment, Treatments
from fastvideo_core.inputs.samples.masks import Masks
from fastvideo_core.inputs.samples.paired import PairedKind, frames_to_time, paired_window
from fastvideo_core.inputs.samples.sample import (
    Clip,
    InputSample,
    Mask,
    PairedClip,
    Verdict,
    entry_id,
    prompt_id,
    window_id,
)
from fastvideo_core.inputs.samples.settings import ScreeningSettings, content_rejection
from fastvideo_core.inputs.samples.windows import (
    ClipRegion,
    Framing,
    clip_region,
    numbered_frames,
    with_frame_folder_rate,
)
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Correction, Probe, Window
from fastvideo_core.models.control import ControlFormat

_TRIAL_FILES_PER_SAMPLE = 4  # with --max-samples, the number of files that are probed at first for each sample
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


@dataclass(frozen=True)
class ScreeningResult:
    """The outcome of screening an input. Each sample is in exactly one of `samples` and `left_out`."""

    samples: Sequence[InputSample]
    left_out: Sequence[Verdict]
    has_clips: bool
    unused_files: UnusedFiles
    kept_columns: Mapping[str, str]  # each column's type, by its name
    misread: Mapping[str, str]  # the ids of rows that release 0.1.0 would have made wrongly, each with the cause
    warnings: Sequence[str]
    control: ControlFormat | None = None  # if so, every sample has a control

    @property
    def inputs(self) -> int:
        return len(self.samples) + len(self.left_out)


def screen(
    entries: Sequence[Entry],
    settings: ScreeningSettings,
    framing: Framing,
    file_info: FileInfoCache,
    on_file: OnFile = lambda _: None,
) -> ScreeningResult:
    """Turn entries into samples, using their files' headers and the measures that `file_info` has cached."""
    treatments = Treatments(settings, framing.geometry)
    masks = Masks(treatments, file_info)
    entries = selection.without_excluded(masks.without_masks(entries), settings)
    if unused := [entry for entry in entries if entry.problem and entry.is_unused]:
        entries = [entry for entry in entries if not entry.is_unused]
    kept = selection.KeptColumns(entries, settings.keep_columns, getattr(settings, "extra_parts", ()))
    has_clips = uses_clips(entries, settings)
    control = dataset_control_format(entries, settings, framing.geometry)
    limit = settings.max_samples
    file_count = _TRIAL_FILES_PER_SAMPLE * (limit or 0)
    while True:  # with --max-samples, screen more and more files until there are enough samples
        subset = _trial_entries(entries, treatments, file_count, settings.seed) if limit else entries
        screener = _Screener(settings, treatments, masks, control, file_info, kept, on_file)
        samples = screener.clips(subset) if has_clips else screener.prompts(subset)
        if not limit or len(samples) >= limit or len(subset) == len(entries):
            break
        file_count *= _TRIAL_FILES_PER_SAMPLE
    unused_files = UnusedFiles.of(unused)
    warnings = [*unused_files.warnings, *screener.warnings]
    if limit and (len(samples) > limit or len(subset) < len(entries)):
        samples = selection.draw_trial_samples(samples, limit, settings.seed)
        remedy = "For all, leave out --max-samples; these rows are reused."
        warnings.append(f"This is a trial of {limit:,} samples. {remedy}")
    misread = screener.misread | _obsolete_v1_row_ids(unused, has_clips=has_clips)
    return ScreeningResult(samples, screener.left_out, has_clips, unused_files, kept.types, misread, warnings, control)


def _trial_entries(entries: Sequence[Entry], treatments: Treatments, count: int, seed: int) -> list[Entry]:
    """Draw `count` files of the subject, and as many for regularisation, of which there may be far more."""
    by_use = defaultdict[bool, list[Entry]](list)
    for entry in entries:
        by_use[treatments.of(entry)[0].is_reg].append(entry)
    return [entry for group in by_use.values() for entry in selection.draw_trial_files(group, count, seed)]


class _Listed(NamedTuple):
    """A captioned clip under one of its treatments, before its header is read."""

    sample: InputSample
    file: File
    entry: Entry
    treatment: Treatment
    paired: Mapping[PairedKind, File | Rejection | Failure]  # its mask and its control, or why one is unusable


class _PairedFile(NamedTuple):
    file: File
    probe: Probe
    digest: str


_PairedFiles = Mapping[PairedKind, _PairedFile]


class _EntrySamples(NamedTuple):
    samples: list[InputSample]  # one for each window
    identity: Any  # two entries are duplicates if this and their files' bytes are equal


@dataclass
class _Screener:
    """One pass over some entries, which collects the verdicts and warnings as it goes."""

    _settings: ScreeningSettings
    _treatments: Treatments
    _masks: Masks
    _control: ControlFormat | None
    _file_info: FileInfoCache
    _kept: selection.KeptColumns
    _on_file: OnFile

    def __post_init__(self) -> None:
        self.left_out: list[Verdict] = []
        self.misread: dict[str, str] = {}
        # Most clips have equal windows, and sharing one object saves memory.
        self._intern_window: Callable[[Window], Window] = lru_cache(1024)(lambda window: window)
        self._untagged: dict[str, None] = {}  # an ordered set of file names
        self._cut_already: list[str] = []
        self._unmasked: dict[str, None] = {}
        self._region_counts = Counter[Any]()  # how often each (file name, range, crop) has occurred

    @property
    def warnings(self) -> Iterator[str]:
        if self._untagged and not self._settings.untagged_hd:
            untagged = count_with_examples(list(self._untagged))
            yield (
                f"HD videos without a colour tag ({untagged}) are read as BT.601, as FFmpeg writes and reads "
                "them. If they come from a camera, give --untagged-hd bt709. --untagged-hd bt601 ends this notice."
            )
        if self._cut_already:
            cut_already = count_with_examples(self._cut_already)
            yield (
                f"Clips that are as long as their range, which lies past their end ({cut_already}), are "
                "taken to be cut already, and are read whole. If all are, give --ranges ignore."
            )
        if self._unmasked:
            unmasked = count_with_examples(list(self._unmasked))
            yield f"Clips without a mask in their mask_path ({unmasked}) are trained on in full."

    def _caption(self, entry: Entry, subject: str, treatment: Treatment) -> str:
        caption = self._choose_caption(entry, subject) or treatment.settings.default_caption or ""
        if treatment.is_reg:
            return selection.without_placeholder(caption)
        return selection.with_trigger_word(caption, self._settings.trigger_word)

    def _choose_caption(self, entry: Entry, subject: str) -> str:
        """Of several captions, choose the one with the smallest hash, so that adding one rarely changes the choice.

        `subject` names the sample. It goes into the hash, so that samples with equal captions choose independently.
        """
        if len(entry.captions) < 2:
            return entry.captions[0] if entry.captions else ""
        intact = [caption for caption in entry.captions if not why_destroyed(caption)]
        return min(intact or entry.captions, key=lambda caption: key_of(self._settings.seed, subject, caption))

    def _keep_or_report(self, sample: InputSample, problem: Rejection | Failure | Unused | None) -> bool:
        """Return True if there is no problem. Otherwise add the sample's verdict to `left_out`, and return False."""
        if isinstance(problem, Failure):
            self.left_out.append(Verdict.failed(sample, str(problem)))
        elif isinstance(problem, Rejection):
            self.left_out.append(Verdict.rejected(sample, problem))
        return problem is None

    def prompts(self, entries: Sequence[Entry]) -> list[InputSample]:
        samples = []
        occurrences = Counter[str]()
        for entry in entries:
            caption = self._choose_caption(entry, entry.file_name)
            id = prompt_id(caption, occurrences[caption])
            text = selection.with_trigger_word(caption, self._settings.trigger_word)
            repeats = self._treatments.of(entry)[0].settings.num_repeats or 1
            sample = InputSample(id, entry.file_name, text, kept=self._kept.values(entry), repeats=repeats)
            occurrences[caption] += 1
            if self._keep_or_report(sample, _caption_problem(text, entry) if text else entry.problem or _NO_CAPTION):
                samples.append(sample)
        return samples

    def clips(self, entries: Sequence[Entry]) -> list[InputSample]:
        samples = self._without_bad_pairs(list(self._without_duplicates(self._cut_into_windows(entries))))
        kept = []
        outcomes = self._file_info.windows([_clip(sample) for sample in samples], self._on_file)
        for sample, (clip, problem) in zip(samples, outcomes, strict=True):
            if isinstance(problem, Rejection) and problem.reason == Reason.SHAPE_CHANGES:
                self.misread[sample.id] = problem.reason
            if clip.measures:
                problem = content_rejection(clip.measures, clip.window.frames, self._settings)
            if self._keep_or_report(sample, problem):
                kept.append(sample if clip is sample.clip else replace(sample, clip=clip))
        return kept

    def _without_bad_pairs(self, samples: list[InputSample]) -> list[InputSample]:
        """Leave out the samples whose mask or control a worker has rejected before."""
        owners = [(sample.id, paired) for sample in samples for paired in sample.paired]
        rejections = self._file_info.paired_rejections(paired for _, paired in owners)
        by_id = {id: rejection for (id, _), rejection in zip(owners, rejections, strict=True) if rejection}
        return [sample for sample in samples if self._keep_or_report(sample, by_id.get(sample.id))]

    def _list(self, entries: Sequence[Entry]) -> Iterator[_Listed]:
        """Give each entry an id, a caption and any mask and control, under each of its treatments."""
        occurrences = Counter[str]()
        for entry in sorted(entries, key=lambda entry: (entry.file_name, entry.captions)):
            name = entry.file_name
            for treatment in self._treatments.of(entry):
                id = entry_id(name, occurrences[name])
                occurrences[name] += 1
                caption = self._caption(entry, id, treatment)
                repeats = treatment.settings.num_repeats or 1
                kept = self._kept.values(entry)
                sample = InputSample(id, name, caption, kept=kept, repeats=repeats, is_reg=treatment.is_reg)
                problem = entry.problem or _caption_problem(caption, entry)
                if not self._keep_or_report(sample, problem) or not entry.file:
                    continue
                mask = self._masks.of(entry, treatment)
                if treatment.settings.mask_path and not mask:
                    self._unmasked[name] = None
                control = control_file_of(entry, self._control)
                found = {PairedKind.MASK: mask, PairedKind.CONTROL: control}
                paired = {kind: file for kind, file in found.items() if file is not None}
                yield _Listed(sample, entry.file, entry, treatment, paired)

    def _read_paired(self, listed: Sequence[_Listed]) -> dict[tuple[PairedKind, File], Any]:
        """Probe and hash each mask and control. Each result is a `_PairedFile`, a `Rejection` or a `Failure`."""
        found = (pair for item in listed for pair in item.paired.items())
        pairs = list(dict.fromkeys((kind, file) for kind, file in found if isinstance(file, File)))
        if not pairs:
            return {}
        files = [file for _, file in pairs]
        probes = self._file_info.probes(files, self._on_file)
        digests = self._file_info.digests(files, [isinstance(probe, Probe) for probe in probes], self._on_file)
        results: dict[tuple[PairedKind, File], _PairedFile | Rejection | Failure] = {}
        for (kind, file), probe, digest in zip(pairs, probes, digests, strict=True):
            if isinstance(probe, Rejection):
                results[kind, file] = kind.unreadable(probe)
            elif isinstance(probe, Failure) or isinstance(digest, Failure):
                results[kind, file] = Failure(f"its {kind}: {digest or probe}")
            else:
                results[kind, file] = _PairedFile(file, probe, str(digest))
        return results

    def _cut_into_windows(self, entries: Sequence[Entry]) -> list[_EntrySamples]:
        listed = list(self._list(entries))
        probes = self._file_info.probes([item.file for item in listed], self._on_file)
        paired_files = self._read_paired(listed)
        frame_numbers = defaultdict[File, set[int]](set)
        for (_, file, entry, _, pairs), probe in zip(listed, probes, strict=True):
            if not isinstance(probe, Probe):
                continue
            numbers = numbered_frames(entry.details.span, probe)
            for second in _looked_up(pairs, paired_files).values():
                if isinstance(second, _PairedFile):
                    numbers += frames_to_time(probe, second.probe)
            if numbers:
                frame_numbers[file].update(numbers)
        times_by_file = self._file_info.frame_times(frame_numbers, self._on_file)
        groups = []
        for item, probe in zip(listed, probes, strict=True):
            times = times_by_file.get(item.file, {}) if times_by_file else {}
            paired = _looked_up(item.paired, paired_files)
            if not isinstance(probe, Probe):
                self._keep_or_report(item.sample, probe)
            elif not isinstance(times, dict):
                self._keep_or_report(item.sample, times)
            elif group := self._entry_samples(item, probe, times, paired):
                groups.append(group)
        return groups

    def _entry_samples(
        self, item: _Listed, probe: Probe, times: Mapping[int, Fraction], paired: _PairedFiles
    ) -> _EntrySamples | None:
        """Make a sample of each of the entry's windows. If the entry is rejected, record that and return None."""
        sample, file, entry, treatment, _ = item
        framing = treatment.framing
        probe = with_frame_folder_rate(probe, file, framing.fps)
        try:
            region = clip_region(probe, entry.details, times)
            sample = self._with_region_id(item, region)
            # Only now does the sample have its stored row's id, by which that row's tensors are kept for its return.
            if not self._keep_or_report(sample, _first_problem(paired.values())):
                return None
            windows = framing.windows(region.probe, sample.id, region.origin, region.crop)
            if windows[-1].frames == 1 and framing.needs_video(self._settings.preprocess_task):
                windows = [window for window in windows if window.frames > 1]
            paired_clips = [_paired_clips(treatment, paired, probe, window, times) for window in windows]
        except RejectedError as error:
            self._keep_or_report(sample, error.rejection)
            return None
        if not windows:
            self.misread[sample.id] = Reason.STILL
            self._keep_or_report(sample, _STILL_PICTURE if probe.is_image else _ONE_FRAME)
            return None
        if probe.is_untagged_hd:
            self._untagged[sample.file_name] = None
        is_excerpt = region.span is not None
        clips = (Clip(file, region.probe, self._intern_window(window), is_excerpt=is_excerpt) for window in windows)
        samples = [
            replace(sample, id=window_id(sample.id, number), clip=clip, **paired_clips[number])
            for number, clip in enumerate(clips)
        ]
        control = paired[PairedKind.CONTROL].digest if PairedKind.CONTROL in paired else None
        if region.span or region.crop or control or self._settings.folders or self._settings.resolutions:
            return _EntrySamples(samples, (entry.captions, region.span, region.crop, control, treatment))
        return _EntrySamples(samples, entry.captions)

    def _with_region_id(self, item: _Listed, region: ClipRegion) -> InputSample:
        """Derive the sample's id from its range and crop, if any. Note clips that are cut already or misread."""
        sample = item.sample
        if region.is_cut_already:
            self._cut_already.append(sample.file_name)
        if region.probe.has_clock_jumps:
            self.misread[sample.id] = Correction.CLOCK
        if not region.span and not region.crop:
            return sample
        self.misread[sample.id] = "range" if region.span else "crop"
        key = sample.file_name, region.span and tuple(map(str, region.span)), region.crop
        id = key_of("excerpt", *key, self._region_counts[key])
        self._region_counts[key] += 1
        return replace(sample, id=id, caption=self._caption(item.entry, id, item.treatment))

    def _without_duplicates(self, groups: Sequence[_EntrySamples]) -> Iterator[InputSample]:
        """Drop duplicates and fill in digests. Hash only a file whose size suggests a duplicate or a stored row."""
        files = [_clip(group.samples[0]).file for group in groups]
        similar_counts = Counter((file.size, group.identity) for file, group in zip(files, groups, strict=True))
        needed = [
            similar_counts[file.size, group.identity] > 1 or self._file_info.may_be_stored(file)
            for file, group in zip(files, groups, strict=True)
        ]
        originals: dict[tuple[str, Any], str] = {}  # the first file name with each (digest, identity)
        digests = self._file_info.digests(files, needed, self._on_file)
        for (windows, identity), digest in zip(groups, digests, strict=True):
            problem: Rejection | Failure | None = digest if isinstance(digest, Failure) else None
            if digest and not problem and similar_counts[_clip(windows[0]).file.size, identity] > 1:
                if original := originals.get((digest, identity)):
                    detail = f"It has the same bytes and caption as {original}. Remove one, or change its caption."
                    problem = Rejection(Reason.DUPLICATE, detail)
                originals.setdefault((digest, identity), windows[0].file_name)
            for sample in windows:
                if self._keep_or_report(sample, problem):
                    yield replace(sample, clip=replace(_clip(sample), digest=digest))


def _looked_up(paired: Mapping[PairedKind, Any], read: Mapping[tuple[PairedKind, File], Any]) -> dict[PairedKind, Any]:
    """Replace each of a clip's mask and control files by the result of reading it."""
    return {kind: read[kind, file] if isinstance(file, File) else file for kind, file in paired.items()}


def _first_problem(outcomes: Iterable[object]) -> Rejection | Failure | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, Rejection | Failure)), None)


def _paired_clips(
    treatment: Treatment, paired: _PairedFiles, probe: Probe, window: Window, times: Mapping[int, Fraction]
) -> dict[str, Any]:
    """Cut a clip's mask and control to one of its windows. Return them under the names of `InputSample`'s fields."""
    settings = treatment.settings
    fields = dict[str, PairedClip]()
    for kind, second in paired.items():
        matching = paired_window(kind, window, probe, second.probe, times)
        if kind == PairedKind.MASK:
            clip = Clip(second.file, second.probe, matching, second.digest)
            fields["mask"] = Mask(kind, clip, from_top=probe.is_image, min_value=settings.mask_min_value or 0.0)
        else:
            matching = replace(matching, corrections=treatment.framing.corrections(second.probe))
            clip = Clip(second.file, second.probe, settings.control_format.window_to_read(matching), second.digest)
            fields["control"] = PairedClip(kind, clip, from_top=probe.is_image)
    return fields


def _obsolete_v1_row_ids(unused: Sequence[Entry], *, has_clips: bool) -> dict[str, str]:
    """Return the ids of rows that release 0.1.0 made from entries that are now left out, each with the cause."""
    ids = dict[str, str]()
    occurrences = Counter[str]()
    id_of = entry_id if has_clips else prompt_id
    for entry in unused:
        if isinstance(entry.problem, Unused) and entry.problem.kind in ("held_out", "thumbnail", "other_column"):
            for subject in [entry.file_name] if has_clips else entry.captions:
                ids[id_of(subject, occurrences[subject])] = entry.problem.kind
                occurrences[subject] += 1
    return ids


def _caption_problem(caption: str, entry: Entry) -> Rejection | None:
    if isinstance(entry.problem, Rejection) and entry.problem.reason in (Reason.NO_CAPTION, Reason.CAPTION_DESTROYED):
        return entry.problem
    if len(caption) > limits.MAX_CAPTION_CHARACTERS:
        detail = f"Its caption has {len(caption):,} characters, past the limit of {limits.MAX_CAPTION_CHARACTERS:,}."
        return Rejection(Reason.CAPTION_TOO_LONG, f"{detail} Shorten it.")
    causes = [why_destroyed(text) for text in entry.captions]
    if causes and all(causes):
        return Rejection(Reason.CAPTION_DESTROYED, str(causes[0]))
    return None if caption else _NO_CAPTION


def _clip(sample: InputSample) -> Clip:
    assert sample.clip is not None
    return sample.clip


def uses_clips(entries: Sequence[Entry], settings: ScreeningSettings) -> bool:
    """Tell whether the rows are made of clips, and refuse prompts where clips are needed."""
    task = settings.preprocess_task
    if task == "text_only" or (task == "ode_trajectory" and all(entry.is_prompt for entry in entries)):
        return False
    if prompt := next((entry for entry in entries if entry.is_prompt), None):
        raise RequestError(
            f"{prompt.file_name} lists prompts without videos or images, and {task} needs a clip for every sample. "
            "Name a table's path column with --path-column. To train on prompts alone, use --preprocess-task "
            "ode_trajectory, in a config `preprocess_task: ode_trajectory`; to store only their embeddings, text_only."
        )
    return True
