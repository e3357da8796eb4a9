"""Tests recovery from simulated crashes at chosen storage operations. tests/flows/test_chaos.py uses SIGKILL."""

import itertools
import shutil
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from tests.support.datasets import NOTHING, assert_same_rows, build
from tests.support.media import sidecar_folder, write_sample

ROLLOUT_OPTIONS = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "guidance_scale": 2}


class Crash(BaseException):
    pass


@contextmanager
def crashing(is_last):
    """Crash on every storage change after the one for which `is_last(name)` is true, except changes to leases."""
    crashed = []

    def guarded(operation):
        def run(storage, name, *rest):
            if "/leases/" not in name:
                if crashed:
                    raise Crash
                crashed.extend([name] * is_last(name))
            return operation(storage, name, *rest)

        return run

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for operation in ("writing", "create", "move", "delete"):
            patch.setattr(Storage, operation, guarded(getattr(Storage, operation)))
        yield


def nth_operation(count, containing=""):
    """Return a predicate that is true for the `count`-th file name that has `containing` in it."""
    counter = itertools.count(1)
    return lambda name: containing in name and next(counter) == count


def test_shards_finished_before_a_crash_are_reused(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 5)
    with crashing(nth_operation(2, "/receipts/")):
        build(clips, tmp_path / "out", samples_per_file=2)
    assert collect_garbage(str(tmp_path / "out")).kept_staged
    assert build(clips, tmp_path / "out", cache_dir=tmp_path / "empty")["encoded"] == NOTHING | {"vae": 1, "text": 1}


def test_changed_settings_do_not_discard_shards_from_a_crashed_run_without_force(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 5)
    with crashing(nth_operation(2, "/receipts/")):
        build(clips, tmp_path / "out", samples_per_file=2)
    with pytest.raises(RequestError, match=r"4 of the 4 stored rows .*frames 9 -> 5"):
        build(clips, tmp_path / "out", num_frames=5)
    assert build(clips, tmp_path / "out")["encoded"]["vae"] == 1


def test_each_finished_rollout_survives_a_crash(tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree")
    with crashing(nth_operation(4 + 2, "/parts/")):  # three prompts and the negative one, then two rollouts
        build(tmp_path / "p.txt", tmp_path / "out", **ROLLOUT_OPTIONS)
    assert build(tmp_path / "p.txt", tmp_path / "out", **ROLLOUT_OPTIONS)["encoded"] == NOTHING | {"rollout": 1}
    assert len(list((tmp_path / "out/_fvflow/staged/parts").iterdir())) == 1  # the negative prompt, until gc
    build(tmp_path / "p.txt", tmp_path / "fresh", **ROLLOUT_OPTIONS)
    assert_same_rows(tmp_path / "out", tmp_path / "fresh")


CLIP_NUMBERS = st.integers(0, 4)
VERSIONS = st.integers(0, 3)
EDITS = st.lists(st.tuples(st.sampled_from(["video", "caption", "delete"]), CLIP_NUMBERS, VERSIONS), max_size=3)
ENDINGS = st.one_of(st.integers(1, 16), st.sampled_from(["finish", "fail a shard", "gc"]))


def check_history(root, history):
    """Apply each (edits, ending) of the history, then check that a last build equals a fresh one."""
    clips = sidecar_folder(root / "in", 3)
    options = {"samples_per_file": 2, "force": True}
    write_sample(clips, "always.mp4", "always there")
    for edits, ending in history:
        for action, slot, version in edits:
            if action == "video":
                write_sample(clips, f"{slot}.mp4", f"clip number {slot}", seed=version)
            elif action == "caption":
                (clips / f"{slot}.txt").write_text(f"caption {version}")
            else:
                (clips / f"{slot}.mp4").unlink(missing_ok=True)
        with crashing(nth_operation(ending) if isinstance(ending, int) else lambda _: False):
            build(clips, root / "out", failing=["shard-00000"] * (ending == "fail a shard"), **options)
        if ending == "gc":
            collect_garbage(str(root / "out"))
    build(clips, root / "out", **options)
    build(clips, root / "fresh", cache_dir=root / "empty")
    assert_same_rows(root / "out", root / "fresh")
    assert verify_dataset(str(root / "out")).problems == []
    shutil.rmtree(root)


HISTORIES = st.lists(st.tuples(EDITS, ENDINGS), min_size=2, max_size=4)


@pytest.mark.slow
def test_any_sequence_of_edits_and_crashes_converges_to_a_fresh_build(tmp_path_factory):
    @settings(max_examples=30)
    @given(HISTORIES)
    def check(history):
        check_history(tmp_path_factory.mktemp("history"), history)

    check()
