"""The metadata in the header of a shared file.

ComfyUI's model library and SwarmUI read the modelspec keys, which Stability AI's Model Spec defines. Model sites and
LoRA browsers read the ss keys, which kohya's trainers write. fvflow reads its own entry.
"""

import json

from PIL import Image

from fastvideo_core.media.encoding import PreviewVideo, image_uri
from fastvideo_core.models.exports import LoraMetadata
from fastvideo_core.models.places import shared_name
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sharing.card import describe_settings, summary_line
from fastvideo_core.sharing.samples import SharedSample
from fastvideo_core.sharing.selection import Selection, Snapshot

_THUMBNAIL_SIZE = (256, 256)
# With these, `--lora` recognises the file. The keys of the training footage are left out.
_FIELDS_OF_FVFLOW = {"trigger_word", "expert", "student", "base_weights", "weights_checksum", "control"}
_FIELDS_OF_FVFLOW |= {"first_frame_rate"}


def file_header(
    selection: Selection, snapshot: Snapshot, record: SamplingRecord, samples: list[SharedSample]
) -> dict[str, str]:
    """Return all entries but those that depend on the tensors: their hash, and a LoRA's rank."""
    model = selection.model
    published = model.family.published_model(model)
    metadata = snapshot.metadata
    stem = selection.file_name(snapshot).removesuffix(".safetensors")
    base_model = shared_name(metadata.base_model or "")
    own = LoraMetadata(**metadata.model_dump(include=_FIELDS_OF_FVFLOW), base_model=base_model, step=snapshot.step)
    header = {
        "format": "pt",
        "fvflow": own.model_dump_json(exclude_defaults=True),
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": published.lora_architecture if selection.is_lora else published.architecture,
        "modelspec.implementation": published.implementation,
        "modelspec.title": stem,
        "modelspec.description": summary_line(selection),
        "modelspec.usage_hint": describe_settings(selection, record),
        "modelspec.resolution": f"{record.width}x{record.height}",
        "ss_output_name": stem,
        "ss_base_model_version": published.title,
        "ss_sd_model_name": base_model,
        "ss_steps": str(snapshot.step),
    }
    if metadata.trigger_word:
        header["modelspec.trigger_phrase"] = metadata.trigger_word
        header["ss_tag_frequency"] = json.dumps({selection.name: {metadata.trigger_word: 1}})
    if metadata.control:
        header |= metadata.control.header
    boundary = model.family.boundary(model)
    if snapshot.expert and boundary:
        switch = round(1000 * boundary)
        lowest, highest = (switch, 1000) if snapshot.expert == "high" else (0, switch)
        header["modelspec.timestep_range"] = f"{lowest},{highest - 1}"
        header["ss_min_timestep"] = str(lowest)
        header["ss_max_timestep"] = str(highest)
    if selection.student and selection.student.block_frames:
        header["config"] = json.dumps({"transformer": {"causal_ar": True}})  # ComfyUI knows a causal model by this
    if samples:
        header["modelspec.thumbnail"] = _thumbnail(samples[0].mp4)
    return header


def _thumbnail(mp4: bytes) -> str:
    frames = PreviewVideo.from_mp4(mp4).frames
    image = Image.fromarray(frames[len(frames) // 2])
    image.thumbnail(_THUMBNAIL_SIZE)
    return image_uri(image, "JPEG", quality=85)
