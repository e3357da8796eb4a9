"""Judges what clips show, from their stored embeddings: against the user's pictures and phrases, and their captions.

Likeness is the cosine of two pictures' embeddings. The cosine of a picture and a text has a different scale in each
model, and for each picture. So a text's match is counted in standard deviations above that of unrelated phrases.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from fastvideo_core.curation.clip import CAPTION_FIT, FAILED, CuratedClip
from fastvideo_core.curation.examples import example_items
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.results import ModelResults
from fastvideo_core.curation.settings import PHRASE_FILTERS, PICTURE_FILTERS, CurationSettings, ModelKind
from fastvideo_core.curation.worker import WorkItem
from fastvideo_core.files.locations import name_of
from fastvideo_core.inputs.entry import count_with_examples
from fastvideo_core.inputs.tables.columns import captions_in
from fastvideo_core.models.vision import Vectors

_UNRELATED = "unrelated"
_UNRELATED_PHRASES = (
    "a bicycle, a piano, a horse, a birthday cake, a library, a waterfall, an airplane, a baby, a flower, a train, "
    "a chess board, a spider, a church, a pair of shoes, a desert, a violin, a fish, a map, a doctor, fireworks, "
    "a bridge, a teapot, a bedroom, a tractor, a parrot, a wedding, a clock, an umbrella, a supermarket, "
    "a tennis player, a candle, a guitar"
)
_MAY_BE_SHOWN = 2  # this many of the unrelated phrases are left out for each clip: those that match it best


class ContentJudge:
    """Lists what must be embedded, and then gives clips their scores and verdicts.

    A criterion is an example picture or a phrase. A clip that a filter cannot judge fails, since to keep it might put
    into training what the user has asked to drop. A check that cannot be made only gives a warning.
    """

    def __init__(self, settings: CurationSettings, folder: CurationFolder, results: ModelResults) -> None:
        self._settings = settings
        self._results = results
        self._criteria = dict[str, list[WorkItem]]()  # by the name of their setting
        if model := results.models.get("embedding"):
            names = [name for name in PICTURE_FILTERS if getattr(settings, name)]
            self._criteria |= {name: example_items(name, settings, model.key, folder) for name in names}
        if "embedding_for_text" in results.models:
            names = [name for name in PHRASE_FILTERS if getattr(settings, name)]
            self._criteria |= {name: self._text_items(getattr(settings, name)) for name in names}
            self._criteria[_UNRELATED] = self._text_items(_UNRELATED_PHRASES.split(", "))
        self.criteria = list(chain(*self._criteria.values()))
        results.load(self.criteria)

    def items_to_embed(self, clips: Sequence[CuratedClip]) -> list[WorkItem]:
        """A clip's items are adjacent, so that one decode serves both models."""
        by_kind = [self._results.items("embedding", clips), self._results.items("embedding_for_text", clips)]
        return self.criteria + [items[index] for index in range(len(clips)) for items in by_kind if index in items]

    def items_to_check(self, clips: Sequence[CuratedClip]) -> dict[int, list[WorkItem]]:
        """Return, by the clip's index, the item of its picture and then one for each of its captions."""
        items = {}
        for index, picture in self._results.items("embedding_for_text", clips).items():
            clip = clips[index]
            if clip.caption and clip.caption_by != "user":
                items[index] = [picture, *self._text_items(captions_in(clip.caption, str(clip)))]
        self._results.load(chain(*items.values()))
        return items

    def filtered(self, clips: Sequence[CuratedClip]) -> tuple[list[CuratedClip], dict[str, Vectors]]:
        """Apply the pictures and phrases. Also return the picture model's embeddings, by clip id."""
        results = self._results
        judged = list(clips)
        embeddings = {}
        can_judge = not results.missing(self.criteria)
        kinds: list[ModelKind] = ["embedding", "embedding_for_text"] if self._settings.has_phrases else ["embedding"]
        for kind in kinds:
            for index, item in results.items(kind, clips).items():
                embedding = results.by_key.get(item.key)
                if embedding is None:
                    judged[index] = replace(judged[index], reason=FAILED, detail=results.failure_message(item.key))
                    continue
                if kind == "embedding":
                    embeddings[clips[index].id] = embedding
                if can_judge:
                    judge = self._by_pictures if kind == "embedding" else self._by_phrases
                    judged[index] = judge(judged[index], embedding)
        return judged, embeddings

    def with_unjudged_failed(self, clips: list[CuratedClip]) -> list[CuratedClip]:
        """If a filter could not run at all, mark the clips that nothing else has dropped."""
        results = self._results
        problem = None
        if self._settings.has_pictures:
            problem = results.unreachable.get("embedding") or self._why_missing(self.criteria)
        if self._settings.has_phrases:
            problem = problem or results.unreachable.get("embedding_for_text") or self._why_missing(self.criteria)
        return [_dropped(clip, FAILED, problem) for clip in clips] if problem else clips

    def with_captions_checked(self, clips: Sequence[CuratedClip]) -> tuple[list[CuratedClip], list[str]]:
        """Score each clip's worst caption, and also return the warnings."""
        checked = list(clips)
        if problem := self._results.unreachable.get("embedding_for_text"):
            return checked, [f"Captions were not checked. {problem}"]
        threshold = self._settings.match_threshold
        criteria_problem = self._why_missing(self.criteria)
        problems = []
        doubtful = []
        for index, items in self.items_to_check(clips).items():
            if problem := criteria_problem or self._why_missing(items):
                problems.append(problem)
                continue
            embeddings = self._embeddings(items)
            score = _rounded(self._matches(embeddings[0], embeddings[1:]).min())
            clip = replace(clips[index], scores={**clips[index].scores, CAPTION_FIT: score})
            if clip.has_doubtful_caption(threshold):
                clip = replace(clip, detail=f"Its caption may not fit: the match is {score:g}, under {threshold:g}.")
                doubtful.append(str(clip))
            checked[index] = clip
        warnings = [f"{len(problems):,} captions were not checked. {problems[0]}"] if problems else []
        if doubtful:
            warnings.append(f"Captions that may not fit ({count_with_examples(doubtful)}). The report shows them.")
        return checked, warnings

    def _by_pictures(self, clip: CuratedClip, embedding: Vectors) -> CuratedClip:
        names = [name for name in PICTURE_FILTERS if name in self._criteria]
        scores = {name: _rounded((self._vectors[name] @ embedding).max()) for name in names}
        clip = replace(clip, scores={**clip.scores, **scores})
        threshold = self._settings.likeness_threshold
        wanted = scores.get("keep_like")
        unwanted = scores.get("drop_like")
        if wanted is not None and wanted < threshold:
            detail = f"Its likeness to --keep-like is {wanted:g}, and --likeness-threshold is {threshold:g}."
            return _dropped(clip, "unlike_pictures", detail)
        # Two subjects of one kind are both above the threshold, so the nearer pictures decide.
        if unwanted is not None and unwanted >= max(threshold, wanted or 0):
            detail = f"Its likeness to --drop-like is {unwanted:g}, and --likeness-threshold is {threshold:g}."
            return _dropped(clip, "like_unwanted", detail)
        return clip

    def _by_phrases(self, clip: CuratedClip, embedding: Vectors) -> CuratedClip:
        threshold = self._settings.match_threshold
        for name in (name for name in PHRASE_FILTERS if name in self._criteria):
            matches = self._matches(embedding, self._vectors[name])
            score = _rounded(matches.max())
            clip = replace(clip, scores={**clip.scores, name: score})
            phrase = getattr(self._settings, name)[matches.argmax()]
            detail = f'Its match with "{phrase}" is {score:g}, and --match-threshold is {threshold:g}.'
            if name == "keep_showing" and score < threshold:
                clip = _dropped(clip, "lacks_phrase", detail)
            if name == "drop_showing" and score >= threshold:
                clip = _dropped(clip, "shows_unwanted", detail)
        return clip

    def _matches(self, embedding: Vectors, texts: Vectors) -> Vectors:
        unrelated = np.sort(self._vectors[_UNRELATED] @ embedding)[:-_MAY_BE_SHOWN]
        matches: Vectors = (texts @ embedding - unrelated.mean()) / max(unrelated.std(), 1e-6)
        return matches

    @cached_property
    def _vectors(self) -> dict[str, Vectors]:
        return {name: self._embeddings(items) for name, items in self._criteria.items()}

    def _embeddings(self, items: Iterable[WorkItem]) -> Vectors:
        return np.array([self._results.by_key[item.key] for item in items], np.float32)

    def _text_items(self, texts: Iterable[str]) -> list[WorkItem]:
        return [WorkItem(None, Annotation.text(text, self._results.models["embedding_for_text"].key)) for text in texts]

    def _why_missing(self, items: Iterable[WorkItem]) -> str | None:
        for item in self._results.missing(items):
            subject = name_of(item.file.url) if item.file else "a text"
            return f"Cannot embed {subject}. {self._results.failure_message(item.key)}"
        return None


def _dropped(clip: CuratedClip, reason: str, detail: str) -> CuratedClip:
    """Give the clip a reason, unless it has one. A clip that the user has kept stays kept all the same."""
    return clip if clip.reason else replace(clip, reason=reason, detail=detail)


def _rounded(score: float) -> float:
    return round(float(score), 3)
