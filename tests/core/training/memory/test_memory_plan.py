"""Tests of the training memory planner at the sizes of published models, using their configs without weights."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import tracing
from benchmarks.counts import home_machine
from benchmarks.host_memory import capped_run
from benchmarks.published import write_configs
from benchmarks.tracing import fake_batch, fake_trainer, traced_decoding, traced_memory
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import CleanLatents
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.fp16 import convert_to_fp16
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.memory.estimate import estimate_memory
from fastvideo_core.training.memory.planner import Hardware, Planner
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.sparsity import as_trained
from tests.support import reference
from tests.support.training import CPU, assert_same_update, forecast, settings_for, slow, trained

GIB = 2**30
SMALL = "Wan2.1-T2V-1.3B"
LARGE = "Wan2.1-T2V-14B"
AT_480P = (16, 21, 60, 104)
TOKENS = 21 * 30 * 52
SELF_FORCING = {"objective": "self_forcing", "student_timesteps": "1000"}
LORA = {"lora_rank": 32}


@pytest.fixture(scope="module")
def published_configs(tmp_path_factory):
    return cache(lambda name, **sizes: write_configs(name, tmp_path_factory.mktemp("configs") / "model", **sizes))


@pytest.fixture
def dry_run(published_configs, tmp_path):
    def plan(name, flags):
        path_flags = [
            "--model-path",
            published_configs(name),
            "--data-path",
            tmp_path / "data",
            "--output-dir",
            tmp_path / "run",
        ]
        return forecast(settings_from([*map(str, path_flags), "--dry-run", *flags.split()]))

    return plan


def planner(folder, gpu, host=None, ranks=1, **options):
    """Return a planner for a 480p video. `gpu` and `host` are memory sizes in GiB."""
    settings = settings_for("a", "b", model_path=folder, **options)
    model = open_model(str(folder), Cache())
    return Planner(settings, model, Workload(TOKENS, TOKENS, 21, ranks=ranks), Hardware(gpu * GIB, host and host * GIB))


def test_the_idle_expert_is_sized_by_its_own_file(dry_run, monkeypatch):
    def sampling_bytes(**stored):
        monkeypatch.setattr("fastvideo_core.training.forecast.stored_bytes_per_weight", lambda _, name: stored[name])
        flags = "--lora-rank 32 --log-validation --gpu-memory 80 --enable-gradient-checkpointing-type full"
        return dry_run("Wan2.2-T2V-A14B", flags)["memory"]["validation"]

    assert sampling_bytes(transformer=1, transformer_2=2) > sampling_bytes(transformer=1, transformer_2=1) + 8 * GIB


def test_larger_gpu_never_gets_a_slower_plan(dry_run):
    summaries = [dry_run(SMALL, f"--gpu-memory {size}") for size in (16, 24, 32, 48, 80, 141, 192)]
    assert all(each["fits"] and each["memory_bytes"] <= each["gpu_bytes"] for each in summaries)
    assert all(each["memory_bytes"] == sum(each["memory"].values()) for each in summaries)
    plans = [each["plan"] for each in summaries]
    assert [plan["cpu_offload"] for plan in plans] == [True, True, False, False, False, False, False]
    assert [plan["checkpointing"] for plan in plans[3:]] == ["attention", "attention", "attention", None]
    assert 0 < plans[3]["kept_blocks"] < plans[4]["kept_blocks"] < plans[5]["kept_blocks"]


def test_dry_run_without_a_gpu_reports_that_the_fit_is_unknown(data, tmp_path):
    summary = forecast(settings_for(data / "t2v", tmp_path))
    assert summary["fits"] is None
    assert "--gpu-memory" in summary["plan"]["reason"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (SMALL, "--gpu-memory 24 --gradient-checkpointing --train-batch-size 4"),
        (SMALL, "--gpu-memory 12 --pack-tokens 131040"),
        (LARGE, "--gpu-memory 12"),
        ("Wan2.2-T2V-A14B", "--gpu-memory 24 --host-memory 12 --lora-rank 32"),
        (LARGE, "--gpu-memory 20.5 --host-memory 16 --lora-rank 32"),
        (LARGE, "--gpu-memory 80 --gradient-checkpointing false"),
    ],
)
def test_every_suggested_remedy_makes_the_run_fit(dry_run, name, flags):
    summary = dry_run(name, flags)
    assert not summary["fits"]
    assert len(summary["would_fit"]) > 1
    for remedy in summary["would_fit"]:
        changed = f"{flags} {remedy}"
        if remedy.startswith("leaving out"):
            changed = re.sub(r"--gradient-checkpointing( false)?", "", flags)
        elif remedy.startswith("GPUs of"):
            changed = f"{flags} --gpu-memory {remedy.split()[2]}"
        elif remedy.endswith("of host memory"):
            changed = f"{flags} --host-memory {remedy.split()[0]}"
        assert dry_run(name, changed)["fits"], remedy


def test_cpu_offload_is_refused_when_host_memory_is_too_small(published_configs):
    assert planner(published_configs(LARGE), 80, host=512).plan.cpu_offload
    with pytest.raises(RequestError, match=r"does not fit.*of the node's 128.0 GiB.*--lora-rank 32"):
        planner(published_configs(LARGE), 80, host=128).check()


def test_explicit_flags_warn_near_the_memory_limit_and_are_refused_far_beyond_it(published_configs):
    assert "may run out of memory" in planner(published_configs(SMALL), 26, gradient_checkpointing=True).check()
    with pytest.raises(RequestError, match="leaving out the flags"):
        planner(published_configs(SMALL), 80, gradient_checkpointing=False).check()


def test_each_oom_retry_uses_a_smaller_plan_until_none_is_left(published_configs):
    memory_needed = []
    size = 80
    while size:
        current = planner(published_configs(SMALL), size)
        memory_needed.append(current.summary()["memory_bytes"])
        error = current.out_of_memory_error()
        size = error.smaller_gpu_memory
    assert memory_needed == sorted(set(memory_needed), reverse=True)
    assert 3 < len(memory_needed) < 12
    assert "--lora-rank 32" in str(error)


def test_gradients_accumulate_unsharded_only_if_they_fit(published_configs):
    options = {"ranks": 8, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    assert planner(published_configs(SMALL), 80, **options).plan.whole_gradients
    assert not planner(published_configs(LARGE), 80, **options).plan.whole_gradients


def test_validation_memory_includes_the_other_expert(dry_run):
    flags = "--gpu-memory 48 --lora-rank 32 --expert high"
    assert not dry_run("Wan2.2-T2V-A14B", f"{flags} --num-latent-t 3")["plan"]["streams_other_expert"]
    assert dry_run("Wan2.2-T2V-A14B", f"{flags} --num-latent-t 3 --log-validation")["plan"]["streams_other_expert"]


def test_a_text_encoder_that_does_not_fit_the_gpu_counts_as_host_memory(dry_run):
    flags = "--lora-rank 32 --num-latent-t 1 --export-adapter-only --log-validation"
    streamed = dry_run(SMALL, f"--gpu-memory 10 {flags}")
    assert streamed["fits"]
    assert streamed["host_bytes"] > 2 * 5.6e9  # UMT5-XXL has 5.7 billion weights
    assert dry_run(SMALL, f"--gpu-memory 24 {flags}")["host_bytes"] < 4 * GIB


@pytest.mark.parametrize(("card", "latent_frames"), [("rtx4090", 21), ("rtx3060-12gb", 9)])
def test_a_lora_of_a_pair_with_samples_fits_a_home_machine_with_no_further_flag(dry_run, card, latent_frames):
    flags = f"--gpu-memory {card} --host-memory 31 --lora-rank 32 --log-validation --num-latent-t {latent_frames}"
    flags += f" --num-frames {4 * latent_frames - 3}"
    summary = dry_run("Wan2.2-T2V-A14B", flags)
    assert summary["fits"]
    assert summary["longest_tokens"] == latent_frames * 30 * 52


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "gpu_gib", "options"),
    [
        ("rtx4090", 23.5, {}),
        ("rtx3060-12gb", 11.6, {"base_precision": "fp8"}),
        ("rtx3060-12gb", 11.6, {"base_precision": "nf4", "optimizer": "adamw8bit"}),
    ],
)
def test_a_full_size_trace_fits_both_home_machines(published_configs, card, gpu_gib, options):
    model = open_model(str(published_configs("Wan2.2-T2V-A14B")), Cache())
    chosen, peaks = home_machine(model, card, **options)
    estimate = estimate_memory(chosen.settings, model, chosen.work, chosen.plan)
    assert chosen.fits
    assert 1.08 * max(peaks.step, peaks.sampling) + 1.5 * GIB < gpu_gib * GIB  # with fragmentation and CUDA's own
    assert estimate.allocated == pytest.approx(peaks.step, rel=0.1)
    assert peaks.pinned <= estimate.offloaded < 16 * GIB


@pytest.mark.slow
def test_the_host_estimate_holds_a_real_run_of_a_model_that_is_larger_than_its_cap(tmp_path):
    result = capped_run(tmp_path)
    assert result.model_bytes > result.cap_bytes
    assert result.streamed_blocks
    assert 0.6 * result.estimated_bytes < result.peak_bytes <= result.estimated_bytes <= result.cap_bytes


def test_the_plan_says_how_much_is_read_from_disk_for_each_pass(dry_run):
    flags = "--gpu-memory 24 --lora-rank 32 --export-adapter-only"
    assert "read from disk" in dry_run(LARGE, f"{flags} --host-memory 32")["plan"]["reason"]
    assert not dry_run(LARGE, f"{flags} --host-memory 64")["reread_bytes"]
    assert not dry_run(LARGE, f"{flags} --host-memory 32 --base-precision fp8")["reread_bytes"]


@pytest.mark.parametrize(
    ("given", "gib"),
    [("RTX 4090", 24), ("NVIDIA GeForce RTX 4070 Ti SUPER", 16), ("3090", 24), ("rtx3060-12gb", 12), ("24GB", 24)],
)
def test_a_card_may_be_named(given, gib):
    assert 0.96 * gib < settings_for("a", "b", gpu_memory=given).gpu_memory <= gib


@pytest.mark.parametrize(("given", "advice"), [("rtx4060ti", "4060ti-16gb"), ("voodoo3", "in GiB"), ("2080", "in GiB")])
def test_a_card_of_unknown_size_is_refused(given, advice):
    with pytest.raises(RequestError, match=advice):
        settings_for("a", "b", gpu_memory=given)


def test_run_that_cannot_fit_is_refused_before_loading_weights(data, tmp_path, monkeypatch):
    monkeypatch.delattr(sharding, "WeightFiles")
    with pytest.raises(RequestError, match=r"does not fit.*GPUs of 2 GiB"):
        trained(data / "t2v", tmp_path, gpu_memory=1)


@pytest.mark.slow
def test_run_resumes_under_a_smaller_memory_plan_and_logs_the_plan(data, plain, tmp_path, caplog):
    trained(data / "t2v", tmp_path / "run", max_train_steps=1)
    fastest = forecast(settings_for(data / "t2v", tmp_path, gpu_memory=80, mixed_precision="no"))["memory_bytes"]
    trained(data / "t2v", tmp_path / "run", gpu_memory=(fastest - 1) / GIB)
    assert re.search("Memory plan: recomputing .* the fastest that fits", caplog.text)
    assert_same_update(tmp_path / "run", plain, reference.T2V)


@pytest.mark.parametrize(
    ("name", "layers", "ranks", "options", "plan"),
    [
        (SMALL, 3, 1, {}, MemoryPlan("attention", 1)),
        slow(SMALL, 30, 1, {}, MemoryPlan("attention", 8)),
        slow(SMALL, 6, 1, {"VSA_sparsity": 0.9}, MemoryPlan("attention", 4)),
        slow(SMALL, 30, 8, {}, MemoryPlan("full")),
        slow(LARGE, 40, 1, {"lora_rank": 32}, MemoryPlan("full")),
        slow(LARGE, 40, 1, {"lora_rank": 32, "base_precision": "fp8"}, MemoryPlan("full")),
        slow(LARGE, 40, 8, {}, MemoryPlan("attention")),
        (SMALL, 2, 1, SELF_FORCING | LORA, MemoryPlan("full")),
        slow(SMALL, 6, 1, {"objective": "dmd"}, MemoryPlan("attention", 2)),
        slow(SMALL, 6, 8, SELF_FORCING, MemoryPlan("full")),
    ],
)
def test_memory_estimate_is_within_ten_percent_of_the_torch_tracker(
    published_configs, name, layers, ranks, options, plan
):
    folder = published_configs(name, num_layers=layers)
    settings = settings_for("a", "b", model_path=folder, mixed_precision="bf16", **options)
    model = open_model(str(folder), Cache())
    estimate = estimate_memory(settings, as_trained(settings, model), Workload(TOKENS, TOKENS, 21, ranks=ranks), plan)
    assert estimate.allocated == pytest.approx(traced_memory(settings, model, plan, ranks, AT_480P), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks", "objective"), [(SMALL, 1, "self_forcing"), (LARGE, 8, "dmd")])
def test_lora_distillation_fits_one_node_according_to_the_torch_tracker(published_configs, name, ranks, objective):
    options = SELF_FORCING | LORA | {"objective": objective, "ema_decay": 0.99, "mixed_precision": "bf16"}
    chosen = planner(published_configs(name), 79, ranks=ranks, **options)
    traced = traced_memory(chosen.settings, chosen.model, chosen.plan, ranks, AT_480P)
    assert chosen.plan.cpu_offload is False
    assert chosen.plan.inputs_on_host is False
    assert 1.08 * traced + 1.5 * GIB < 79.6 * GIB  # with fragmentation and CUDA's own, on an H100
    estimate = estimate_memory(chosen.settings, chosen.model, chosen.work, chosen.plan)
    assert estimate.allocated == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "ranks", "options", "plan"),
    [
        ("Wan2.1-I2V-14B-480P", AT_480P, 8, LORA, MemoryPlan("full")),
        ("Wan2.2-TI2V-5B", (48, 31, 44, 80), 1, {}, MemoryPlan("full")),
        ("Wan2.2-T2V-A14B", AT_480P, 1, LORA | {"expert": "low"}, MemoryPlan("full")),
        ("Wan2.2-I2V-A14B", AT_480P, 1, LORA | {"expert": "low"}, MemoryPlan("full", streams_other_expert=True)),
    ],
)
def test_memory_estimate_of_a_student_is_within_ten_percent_of_the_torch_tracker(
    published_configs, name, shape, ranks, options, plan
):
    folder = published_configs(name, num_layers=6)
    student = {"objective": "dmd", "student_timesteps": "1000,500", "mixed_precision": "bf16"}
    settings = settings_for("a", "b", model_path=folder, **student, **options)
    model = open_model(str(folder), Cache())
    tokens = model.geometry.tokens(shape)
    estimate = estimate_memory(settings, model, Workload(tokens, tokens, shape[1], ranks=ranks), plan)
    assert estimate.allocated == pytest.approx(traced_memory(settings, model, plan, ranks, shape), rel=0.1)


def test_dry_run_of_a_two_expert_student_counts_the_weights_of_both_experts(dry_run):
    memory = dry_run("Wan2.2-T2V-A14B", "--objective dmd --lora-rank 32 --gpu-memory 400")["memory"]
    assert memory["weights"] == pytest.approx(2 * 28.6e9, rel=0.05)


def test_high_noise_student_is_refused_if_the_low_noise_one_would_not_fit(published_configs):
    options = {"objective": "dmd", "expert": "high", "gradient_checkpointing": True, "host_memory": 1000} | LORA
    high = planner(published_configs("Wan2.2-T2V-A14B"), 80, **options)
    tight = replace(high, hardware=Hardware(int(high.summary()["memory_bytes"] / 1.24)))  # a quarter more is tried
    with pytest.raises(RequestError, match=r"does not fit.*the other expert streamed"):
        tight.check()


@pytest.fixture
def cudas_autocast(monkeypatch):
    """Make CPU autocast compute rms_norm in float32, as CUDA autocast does."""
    stock = F.rms_norm

    def rms_norm(values, shape, weight=None, eps=None):
        if torch.is_autocast_enabled("cpu"):
            return stock(values.float(), shape, weight.float(), eps)
        return stock(values, shape, weight, eps)

    monkeypatch.setattr(F, "rms_norm", rms_norm)


@pytest.mark.usefixtures("cudas_autocast")
@pytest.mark.parametrize(
    ("name", "layers", "ranks", "options", "plan", "tolerance"),
    [
        ("LTX-2.3", 4, 1, LORA, MemoryPlan("attention", 2), 0.05),
        slow("LTX-2.3", 48, 1, LORA, MemoryPlan("attention", 28), 0.01),
        slow("LTX-2.3", 48, 8, {}, MemoryPlan("attention", 19), 0.03),
        slow("LTX-2", 12, 8, {}, MemoryPlan(), 0.1),
        slow("LTX-2", 12, 8, {}, MemoryPlan("full"), 0.1),
        slow("LTX-2", 4, 1, LORA, MemoryPlan("ops"), 0.05),
        slow("LTX-2.3", 4, 1, LORA | {"with_audio": True}, MemoryPlan("attention", 2), 0.05),
        slow("LTX-2", 4, 1, LORA | {"with_audio": True}, MemoryPlan("ops"), 0.05),
        slow("LTX-2", 12, 8, {"with_audio": True}, MemoryPlan(), 0.1),
        slow("LTX-2", 2, 1, {"with_audio": True}, MemoryPlan(), 0.02),
        slow("LTX-2.3", 4, 1, {"with_audio": True}, MemoryPlan("attention", 2), 0.02),
    ],
)
def test_ltx2_memory_estimate_matches_the_torch_tracker(
    published_configs, name, layers, ranks, options, plan, tolerance
):
    folder = published_configs(name, num_layers=layers)
    settings = settings_for("a", "b", model_path=folder, mixed_precision="bf16", **options)
    model = open_model(str(folder), Cache()).with_audio(bool(settings.with_audio))
    estimate = estimate_memory(settings, model, Workload(6144, 6144, 16, ranks=ranks), plan)
    traced = traced_memory(settings, model, plan, ranks, (128, 16, 16, 24))
    assert estimate.allocated == pytest.approx(traced, rel=tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("cudas_autocast")
@pytest.mark.parametrize(
    ("name", "ranks", "options", "plan"),
    [
        ("LTX-2.3", 1, LORA, MemoryPlan("attention", 2)),
        ("LTX-2", 1, LORA, MemoryPlan()),
        ("LTX-2", 1, LORA, MemoryPlan("full")),
        ("LTX-2", 8, {}, MemoryPlan()),
        ("LTX-2", 2, LORA | {"sp_size": 2}, MemoryPlan()),
        ("LTX-2.3", 1, LORA | {"with_audio": True}, MemoryPlan("attention", 2)),
        ("LTX-2", 1, LORA | {"with_audio": True}, MemoryPlan()),
    ],
)
def test_ltx2_memory_estimate_with_keyframes_matches_the_torch_tracker(
    published_configs, monkeypatch, name, ranks, options, plan
):
    def with_keyframes(*given):
        batch = fake_batch(*given)
        (example,) = batch.examples
        keyframes = (CleanLatents(torch.empty(128, 1, 16, 24), frame=8),) * 3
        return replace(batch, examples=[replace(example, video=replace(example.video, appended=keyframes))])

    monkeypatch.setattr(tracing, "fake_batch", with_keyframes)
    folder = published_configs(name, num_layers=4)
    settings = settings_for("a", "b", model_path=folder, mixed_precision="bf16", **options)
    model = open_model(str(folder), Cache()).with_audio(bool(settings.with_audio))
    estimate = estimate_memory(settings, model, Workload(7296, 7296, 16, has_clean_tokens=True, ranks=ranks), plan)
    traced = traced_memory(settings, model, plan, ranks, (128, 16, 16, 24))
    assert 0.97 * traced < estimate.allocated < 1.12 * traced


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, "Wan2.2-TI2V-5B", "LTX-2"])
def test_tiled_decoding_estimate_is_slightly_above_the_torch_tracker(published_configs, name):
    model = open_model(str(published_configs(name)), Cache())
    shape = model.geometry.latent_shape(*((121, 512, 768) if name == "LTX-2" else (9, 256, 288)))
    assert 1 < model.family.decoding_bytes(model, model.geometry.tokens(shape)) / traced_decoding(model, shape) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, "Wan2.2-TI2V-5B"])
def test_decoding_in_fp16_needs_less_memory_than_the_estimate_for_fp32(published_configs, name):
    model = open_model(str(published_configs(name)), Cache())
    shape = model.geometry.latent_shape(9, 256, 288)
    estimate = model.family.decoding_bytes(model, model.geometry.tokens(shape))
    assert traced_decoding(model, shape, convert_to_fp16) < 0.8 * estimate


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {}], ids=["lora", "full"])
def test_weights_that_diffusers_keeps_in_float32_stay_float32_in_training(options):
    stock = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.bfloat16)
    float32_names = {name for name, weight in stock.named_parameters() if weight.dtype == torch.float32}
    settings = settings_for("a", "b", mixed_precision="bf16", **options)
    ours = sharding.named_weights(sharding.load(settings, open_model("tiny", Cache()), "transformer", CPU))
    assert {"blocks.0.scale_shift_table", "blocks.0.norm2.weight", "scale_shift_table"} < float32_names
    assert {ours[name].dtype for name in float32_names} == {torch.float32}


@pytest.mark.slow
def test_sharded_blocks_compute_layer_norms_in_float32():
    settings = settings_for("a", "b", mixed_precision="bf16")
    model = open_model("tiny", Cache())
    seen = set()
    with fake_trainer(settings, model, MemoryPlan(), ranks=2) as trainer:
        for name, module in trainer.denoiser.named_modules():
            if name.endswith(("norm2", "attn1.to_q")):
                module.register_forward_pre_hook(lambda layer, _: seen.add((type(layer).__name__, layer.weight.dtype)))
        trainer.accumulate(1, fake_batch(model, (16, 1, 4, 4)))
    assert seen == {("FP32LayerNorm", torch.float32), ("Linear", torch.bfloat16)}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(("whole", "scatters"), [(False, 3), (True, 1)])
def test_hsdp_all_reduces_once_per_step_and_scatters_once_with_unsharded_gradients(whole, scatters):
    settings = settings_for("a", "b", hsdp_replicate_dim=2, gradient_accumulation_steps=3)
    model = open_model("tiny", Cache())
    groups = 4  # three blocks, and the rest
    with fake_trainer(settings, model, MemoryPlan(whole_gradients=whole), ranks=4) as trainer, Counting() as sent:
        for number in (1, 2, 3):
            trainer.accumulate(number, fake_batch(model, (16, 1, 4, 4)))
    assert sent.counts["allreduce_"] == groups
    assert sent.counts["_reduce_scatter_base_"] == scatters * groups


def test_no_shorter_length_is_suggested_for_a_model_that_is_given_its_last_frame(dry_run):
    flags = "--gpu-memory 12 --lora-rank 32"
    assert "--num-latent-t" in " ".join(dry_run("Wan2.1-I2V-14B-720P", flags)["would_fit"])
    assert "--num-latent-t" not in " ".join(dry_run("Wan2.1-FLF2V-14B-720P", flags)["would_fit"])
