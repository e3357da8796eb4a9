"""Stateful Hypothesis tests that run random sequences of curation, training and sampling commands.

After any sequence, edits to the clip table must stay with their footage, dropped footage must not be trained on, and
export metadata must describe the exported weights.

The tests track the expected state for each "piece", a fixed span of frames in a video. A table row is identified by
the video that the test wrote at its path, and a training sample by comparing its latents with those of diffusers' VAE.
"""

import json
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from safetensors.torch import load_file

from fastvideo_core import build_dataset, generate_from_prompts, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.training.methods.flow_matching.objective import FlowMatching
from fastvideo_core.training.trainer import Trainer
from tests.support import reference
from tests.support.footage import FPS, curate, film, rows_of, save, shot
from tests.support.training import interrupted_in_step

VIDEOS = 5
PIECE = 12  # frames. Each video has two shots of two pieces, and every row begins and ends with a piece
PIECES = 4
NAMES = ("1.mp4", "2.mp4", "3.mp4", "more/1.mp4")
SIZE = {"max_height": 64, "max_width": 64, "num_frames": 5}

any_number = st.integers(0, 59)  # picks among whatever there is at that moment
curation_options = st.sampled_from([{}, {"max_seconds": PIECE / FPS}, {"stages": "scores,duplicates"}])


@cache
def video_bytes(video):
    with tempfile.TemporaryDirectory() as folder:
        film(path := Path(folder, "a.mp4"), *(shot(10 * video + each, 2 * PIECE, 64, 64, 2) for each in (1, 2)))
        return path.read_bytes()


@cache
def latents_of_pieces():
    latents = {}
    for video in range(VIDEOS):
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            Path(file.name).write_bytes(video_bytes(video))
            frames = reference.frames(file.name, PIECE * PIECES)
        for piece in range(PIECES):
            latents[video, piece] = reference.posterior(frames[piece * PIECE :][: SIZE["num_frames"]]).mean[0]
    return latents


def piece_shown_by(latents):
    """Return the (video, piece) whose reference latents match `latents`."""
    distances = {piece: float((latents - known).norm() / known.norm()) for piece, known in latents_of_pieces().items()}
    piece = min(distances, key=distances.get)
    assert distances[piece] < 0.01
    return piece


def pick(things, number):
    return things[number % len(things)]


class Curating(RuleBasedStateMachine):
    """A user who changes the footage and the table, and curates now and then."""

    def __init__(self, root):
        super().__init__()
        self.root = root  # the same for every sequence, since a replay must draw the same order of samples
        self.footage = self.root / "footage"
        self.curation = self.root / "curation"
        self.cutting = {}
        self.videos = {}  # current file name -> video number
        self.videos_in_table = {}  # path when the table was written -> video number
        self.captions = {}  # captions, notes and dropped are keyed by (video, piece)
        self.notes = {}
        self.dropped = set()
        self.edits = 0

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize(cutting=curation_options)
    def begin(self, cutting):
        for video in range(2):
            self.put(NAMES[video], video)
        self.change_cutting(cutting)

    def put(self, name, video):
        (self.footage / name).parent.mkdir(parents=True, exist_ok=True)
        (self.footage / name).write_bytes(video_bytes(video))
        self.videos[name] = video

    @rule(name=st.sampled_from(NAMES), number=any_number)
    def add_or_replace_footage(self, name, number):
        self.put(name, pick([video for video in range(VIDEOS) if video not in self.videos.values()], number))

    @precondition(lambda self: len(self.videos) > 1)
    @rule(number=any_number)
    def remove_footage(self, number):
        name = pick(sorted(self.videos), number)
        (self.footage / name).unlink()
        del self.videos[name]

    @rule(names=st.permutations(NAMES))
    def rename_footage(self, names):
        new_names = dict(zip(self.videos, names, strict=False))
        for name in self.videos:
            (self.footage / name).rename(self.root / f"{self.videos[name]}.moving")
        self.videos = {new_names[name]: video for name, video in self.videos.items()}
        for name, video in self.videos.items():
            (self.footage / name).parent.mkdir(exist_ok=True)
            (self.root / f"{video}.moving").rename(self.footage / name)

    @rule()
    def move_the_folder(self):
        self.footage = self.footage.rename(f"{self.footage}2")

    @rule(number=any_number, edit=st.sampled_from(["caption", "drop", "delete", "keep", "note", "shorten"]))
    def edit_the_table(self, number, edit):
        rows = rows_of(self.curation)
        if not (present := [row for row in rows if row["reason"] != "not_in_input"]) or len(rows) == 1:
            return
        row = pick(present, number)
        pieces = self.pieces_of(row)
        self.edits += 1
        if edit == "caption":
            row["caption"] = f"my caption {self.edits}"
            self.captions |= dict.fromkeys(pieces, row["caption"])
        elif edit == "note" and not row.get("note"):
            row["note"] = f"on video {pieces[0][0]}, note {self.edits}"
            self.notes |= dict.fromkeys(pieces, row["note"])
        elif edit == "keep":
            row["keep"] = "true"
            self.dropped -= set(pieces)
        elif edit == "drop":
            row["keep"] = "false"
            self.dropped |= set(pieces)
        elif edit == "delete":
            rows.remove(row)
            self.dropped |= set(pieces)
            for piece in pieces:
                self.captions.pop(piece, None)
                self.notes.pop(piece, None)
        elif edit == "shorten" and len(pieces) > 1:
            row["end"] = str(float(row["end"]) - PIECE / FPS)
            self.dropped.add(pieces[-1])
        save(self.curation, rows)

    def pieces_of(self, row):
        """Return the (video, piece) pairs that a table row covers."""
        first, stop = (round(float(row[column]) * FPS / PIECE) for column in ("start", "end"))
        return [(self.videos_in_table[row["file_name"]], piece) for piece in range(first, stop)]

    @rule(cutting=curation_options)
    def change_cutting(self, cutting):
        self.cutting = cutting
        self.curate()

    @rule()
    def curate(self):
        curate(self.footage, self.curation, min_seconds=0, **self.cutting)
        self.videos_in_table = {str(self.footage / name): video for name, video in self.videos.items()}
        kept = [
            (piece, row) for row in rows_of(self.curation) if row["keep"] == "true" for piece in self.pieces_of(row)
        ]
        present = {(video, piece) for video in self.videos.values() for piece in range(PIECES)}
        assert sorted(piece for piece, _ in kept) == sorted(present - self.dropped)
        for piece, row in kept:
            assert row["caption"] == self.captions.get(piece, "")
            if piece in self.notes:
                assert self.notes[piece] in row["note"].split("; ")
            for note in filter(None, row.get("note", "").split("; ")):
                assert note.startswith(f"on video {piece[0]},")


class Training(Curating):
    """The same user, who also trains, stops, resumes, extends and samples."""

    def __init__(self, root):
        super().__init__(root)
        latents_of_pieces()  # now, since diffusers cannot load a model in the loader's threads
        self.run = self.root / "run"
        self.trigger_word = "ohwx"
        self.last_step = 2
        self.steps = []  # for each step of the present weights, its pieces and captions
        self.held_out = set()  # the pieces that were scored during the last command

    @rule(word=st.sampled_from(["ohwx", "sks"]))
    def change_the_trigger_word(self, word):
        self.trigger_word = word

    @rule(more=st.integers(0, 3), stops=st.booleans(), choice=st.sampled_from(["continue", "restart"]))
    def train(self, more, stops, choice):
        self.curate()
        if len([row for row in rows_of(self.curation) if row["keep"] == "true"]) < 2:
            return
        dataset = {"input": self.curation / "clips.csv", "output_dir": self.root / "data", "force": True, **SIZE}
        build_dataset({"model_path": "tiny", "default_caption": "a pan", "trigger_word": self.trigger_word, **dataset})
        self.last_step += more
        stops = stops and len(self.steps) + 1 < self.last_step
        try:
            self.attempt(stops)
        except RequestError as error:
            if not self.steps or "--on-change" not in str(error):
                raise
            self.last_step = max(self.last_step, len(self.steps) + 1)
            if choice == "restart":
                self.steps = []
            self.attempt(stops, on_change=choice)
        if not stops:
            self.check_export()

    def attempt(self, stops, **options):
        request = {"model_path": "tiny", "data_path": self.root / "data", "output_dir": self.run, "lora_rank": 2}
        request |= {"max_train_steps": self.last_step, "snapshot_steps": 1, "learning_rate": 1e-2}
        request |= {"held_out_samples": 1, "export_adapter_only": True, "wandb_mode": "disabled"}
        with self.watching(), interrupted_in_step(len(self.steps) + 1) if stops else nullcontext():
            train_model(request | options)

    @contextmanager
    def watching(self):
        """Check the footage and captions of each training step, and record which footage is held out."""
        make_example = FlowMatching.example
        take_step = Trainer.step
        made = []
        self.held_out = set()

        def example(objective, row, random, *, held_out=False):
            piece = piece_shown_by(row["vae_latent"])
            if held_out:
                self.held_out.add(piece)
            made.append((result := make_example(objective, row, random, held_out=held_out), piece, row["caption"]))
            return result

        def step(trainer, number, batches):
            targets = [each.target for batch in batches for each in batch.examples]
            shown = [(piece, caption) for each, piece, caption in made if any(each.target is it for it in targets)]
            self.check_step(number, shown)
            return take_step(trainer, number, batches)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FlowMatching, "example", example)
            patch.setattr(Trainer, "step", step)
            yield
        assert not self.held_out & {piece for step in self.steps for piece, _ in step}

    def check_step(self, number, shown):
        assert number == len(self.steps) + 1, "a step was lost or taken twice"
        assert shown
        for piece, caption in shown:
            assert piece not in self.dropped
            assert piece[0] in self.videos.values()
            assert caption == f"{self.trigger_word}, {self.captions.get(piece, 'a pan')}"
        self.steps.append(shown)

    def word_of_the_weights(self):
        """Return the trigger word that the last training step used."""
        return self.steps[-1][0][1].partition(",")[0]

    def check_export(self):
        note = json.loads((self.run / "export/fvflow.json").read_text())
        assert note["steps"] == len(self.steps)
        assert note["trigger_word"] == self.word_of_the_weights()

    @precondition(lambda self: self.steps)
    @rule()
    def sample(self):
        request = {"model_path": self.run, "output_dir": self.root / "videos", "prompt": "[trigger] waves"}
        (video,) = generate_from_prompts(request | {"num_inference_steps": 1}).videos
        assert video.prompt == f"{self.word_of_the_weights()} waves"
        (lora,) = json.loads(Path(video.settings).read_text())["lora"]
        (newest,) = self.run.glob(f"export-{len(self.steps)}/pytorch_lora_weights.safetensors")
        torch.testing.assert_close(load_file(lora.rpartition(":")[0]), load_file(newest), atol=0, rtol=0)


def run_machine(machine, root, sequences, steps):
    """Run the state machine without shrinking, which would take hours."""
    options = settings(max_examples=sequences, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(lambda: machine(root), settings=options)


@pytest.mark.parametrize("sequences", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_clip_table_edits_stay_with_their_footage(tmp_path, sequences):
    run_machine(Curating, tmp_path / "project", sequences, 30)


@pytest.mark.parametrize("sequences", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_training_uses_only_kept_footage_and_exports_accurate_metadata(tmp_path, sequences):
    run_machine(Training, tmp_path / "project", sequences, 25)
