"""The memory plan at Wan's published sizes, from configs alone."""

import re
from collections import Counter
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.published import write_configs
from benchmarks.tracing import fake_batch, fake_trainer, traced_decoding, traced_memory
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.memory.planner import Hardware, Planner, estimate_memory
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.network import sharding
from tests.support import reference
from tests.support.training import CPU, assert_same_update, forecast, settings_for, slow, trained

GIB = 2**30
SMALL = "Wan2.1-T2V-1.3B"
LARGE = "Wan2.1-T2V-14B"
AT_480P = (16, 21, 60, 104)
TOKENS = 21 * 30 * 52
FORCING = {"objective": "self_forcing", "student_timesteps": "1000"}
LORA = {"lora_rank": 32}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda name, **sizes: write_configs(name, tmp_path_factory.mktemp("configs") / "model", **sizes))


@pytest.fixture
def planned(published, tmp_path):
    def plan(name, flags):
        places = ["--model-path", published(name), "--data-path", tmp_path / "data", "--output-dir", tmp_path / "run"]
        return forecast(settings_from([*map(str, places), "--dry-run", *flags.split()]))

    return plan


def planner(folder, gpu, host=None, ranks=1, **options):
    settings = settings_for("a", "b", model_path=folder, **options)
    model = open_model(str(folder), Cache())
    return Planner(settings, model, Workload(TOKENS, TOKENS, 21, ranks=ranks), Hardware(gpu * GIB, host and host * GIB))


def test_a_larger_card_never_gets_a_slower_plan(planned):
    summaries = [planned(SMALL, f"--gpu-memory {size}") for size in (16, 24, 32, 48, 80, 141, 192)]
    assert all(each["fits"] and each["memory_bytes"] <= each["gpu_bytes"] for each in summaries)
    assert all(each["memory_bytes"] == sum(each["memory"].values()) for each in summaries)
    plans = [each["plan"] for each in summaries]
    assert [plan["cpu_offload"] for plan in plans] == [True, True, False, False, False, False, False]
    assert [plan["checkpointing"] for plan in plans[3:]] == ["attention", "attention", "attention", None]
    assert 0 < plans[3]["kept_blocks"] < plans[4]["kept_blocks"] < plans[5]["kept_blocks"]


def test_without_a_card_the_dry_run_says_that_it_cannot_tell(data, tmp_path):
    summary = forecast(settings_for(data / "t2v", tmp_path))
    assert summary["fits"] is None
    assert "--gpu-memory" in summary["plan"]["reason"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (SMALL, "--gpu-memory 24 --gradient-checkpointing --train-batch-size 4"),
        (SMALL, "--gpu-memory 12 --pack-tokens 131040"),
        (LARGE, "--gpu-memory 12"),
        (LARGE, "--gpu-memory 80 --gradient-checkpointing false"),
    ],
)
def test_each_change_that_is_said_to_fit_does(planned, name, flags):
    summary = planned(name, flags)
    assert not summary["fits"]
    assert summary["memory_bytes"] > summary["gpu_bytes"]
    assert len(summary["would_fit"]) > 1
    for remedy in summary["would_fit"]:
        changed = f"{flags} {remedy}"
        if remedy.startswith("leaving out"):
            changed = re.sub(r"--gradient-checkpointing( false)?", "", flags)
        elif remedy.startswith("GPUs of"):
            changed = f"{flags} --gpu-memory {remedy.split()[2]}"
        assert planned(name, changed)["fits"], remedy


def test_weights_are_not_offloaded_to_a_host_that_cannot_hold_them(published):
    assert planner(published(LARGE), 80, host=512).plan.cpu_offload
    with pytest.raises(RequestError, match=r"does not fit.*of the node's 128.0 GiB.*--lora-rank 32"):
        planner(published(LARGE), 80, host=128).check()


def test_flags_are_followed_with_a_warning_near_the_limit_and_refused_far_beyond(published):
    assert "may run out of memory" in planner(published(SMALL), 26, gradient_checkpointing=True).check()
    with pytest.raises(RequestError, match="leaving out the flags"):
        planner(published(SMALL), 80, gradient_checkpointing=False).check()


def test_each_plan_after_running_out_is_smaller_until_there_is_none(published):
    needs = []
    size = 80
    while size:
        current = planner(published(SMALL), size)
        needs.append(current.summary()["memory_bytes"])
        error = current.out_of_memory_error()
        size = error.smaller_gpu_memory
    assert needs == sorted(set(needs), reverse=True)
    assert 3 < len(needs) < 12
    assert "--lora-rank 32" in str(error)


def test_gradients_wait_unsharded_only_where_they_fit(published):
    options = {"ranks": 8, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    assert planner(published(SMALL), 80, **options).plan.whole_gradients
    assert not planner(published(LARGE), 80, **options).plan.whole_gradients


def test_validation_counts_the_other_expert_and_the_text_encoder(planned):
    flags = "--gpu-memory 48 --lora-rank 32 --expert high"
    assert not planned("Wan2.2-T2V-A14B", f"{flags} --num-latent-t 3")["plan"]["cpu_offload"]
    assert planned("Wan2.2-T2V-A14B", f"{flags} --num-latent-t 3 --log-validation")["plan"]["cpu_offload"]
    flags = "--gpu-memory 10 --lora-rank 32 --num-latent-t 1"  # UMT5-XXL has 5.7 billion weights
    assert planned(SMALL, flags)["fits"]
    assert not planned(SMALL, f"{flags} --log-validation")["fits"]


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(data, tmp_path, monkeypatch):
    monkeypatch.delattr(sharding, "WeightFiles")
    with pytest.raises(RequestError, match=r"does not fit.*GPUs of 2 GiB"):
        trained(data / "t2v", tmp_path, gpu_memory=1)


@pytest.mark.slow
def test_a_run_resumes_under_the_smallest_plan_and_says_so(data, plain, tmp_path, caplog):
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
        slow(SMALL, 30, 8, {}, MemoryPlan("full")),
        slow(LARGE, 40, 1, {"lora_rank": 32}, MemoryPlan("full")),
        slow(LARGE, 40, 1, {"lora_rank": 32, "base_precision": "fp8"}, MemoryPlan("full")),
        slow(LARGE, 40, 8, {}, MemoryPlan("attention")),
        (SMALL, 2, 1, FORCING | LORA, MemoryPlan("full")),
        slow(SMALL, 6, 1, {"objective": "dmd"}, MemoryPlan("attention", 2)),
        slow(SMALL, 6, 8, FORCING, MemoryPlan("full")),
    ],
)
def test_the_estimate_is_within_a_tenth_of_torchs_own_tracker(published, name, layers, ranks, options, plan):
    folder = published(name, num_layers=layers)
    settings = settings_for("a", "b", model_path=folder, mixed_precision="bf16", **options)
    model = open_model(str(folder), Cache())
    estimate = estimate_memory(settings, model, Workload(TOKENS, TOKENS, 21, ranks=ranks), plan)
    assert estimate.allocated == pytest.approx(traced_memory(settings, model, plan, ranks, AT_480P), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks", "objective"), [(SMALL, 1, "self_forcing"), (LARGE, 8, "dmd")])
def test_two_adapters_on_the_teacher_fit_one_node_by_torchs_own_tracker(published, name, ranks, objective):
    options = FORCING | LORA | {"objective": objective, "ema_decay": 0.99, "mixed_precision": "bf16"}
    chosen = planner(published(name), 79, ranks=ranks, **options)
    traced = traced_memory(chosen.settings, chosen.model, chosen.plan, ranks, AT_480P)
    assert chosen.plan.cpu_offload is False
    assert chosen.plan.inputs_on_host is False
    assert 1.08 * traced + 1.5 * GIB < 79.6 * GIB  # with fragmentation and CUDA's own, on an H100
    estimate = estimate_memory(chosen.settings, chosen.model, chosen.work, chosen.plan)
    assert estimate.allocated == pytest.approx(traced, rel=0.1)


@pytest.fixture
def cudas_autocast(monkeypatch):
    """Unlike a CPU's, it computes rms_norm in float32."""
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
    ],
)
def test_ltx2s_estimate_agrees_with_the_tracker_too(published, name, layers, ranks, options, plan, tolerance):
    folder = published(name, num_layers=layers)
    settings = settings_for("a", "b", model_path=folder, mixed_precision="bf16", **options)
    model = open_model(str(folder), Cache())
    estimate = estimate_memory(settings, model, Workload(6144, 6144, 16, ranks=ranks), plan)
    traced = traced_memory(settings, model, plan, ranks, (128, 16, 16, 24))
    assert estimate.allocated == pytest.approx(traced, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, "Wan2.2-TI2V-5B", "LTX-2"])
def test_the_estimate_for_decoding_in_tiles_is_a_little_above_torchs_own_tracker(published, name):
    model = open_model(str(published(name)), Cache())
    shape = model.geometry.latent_shape(*((121, 512, 768) if name == "LTX-2" else (9, 256, 288)))
    assert 1 < model.family.decoding_bytes(model, model.geometry.tokens(shape)) / traced_decoding(model, shape) < 1.5


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {}], ids=["lora", "full"])
def test_the_tables_that_diffusers_keeps_in_float32_are_so_in_training(options):
    stock = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.bfloat16)
    exact = {name for name, weight in stock.named_parameters() if weight.dtype == torch.float32}
    settings = settings_for("a", "b", mixed_precision="bf16", **options)
    ours = sharding.named_weights(sharding.load(settings, open_model("tiny", Cache()), "transformer", CPU))
    assert {"blocks.0.scale_shift_table", "blocks.0.norm2.weight", "scale_shift_table"} < exact
    assert {ours[name].dtype for name in exact} == {torch.float32}


@pytest.mark.slow
def test_sharded_blocks_compute_with_those_tables_in_float32():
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
def test_copies_exchange_gradients_once_a_step_and_shards_too_if_they_can_keep_them(whole, scatters):
    settings = settings_for("a", "b", hsdp_replicate_dim=2, gradient_accumulation_steps=3)
    model = open_model("tiny", Cache())
    groups = 4  # three blocks, and the rest
    with fake_trainer(settings, model, MemoryPlan(whole_gradients=whole), ranks=4) as trainer, Counting() as sent:
        for number in (1, 2, 3):
            trainer.accumulate(number, fake_batch(model, (16, 1, 4, 4)))
    assert sent.counts["allreduce_"] == groups
    assert sent.counts["_reduce_scatter_base_"] == scatters * groups
