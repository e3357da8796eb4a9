"""Lists the files near a transformer in ComfyUI's layout, and finds an expert's partner among them by its name."""

import os
import re
from pathlib import Path

from fastvideo_core.config.file import parse_yaml
from fastvideo_core.errors import RequestError
from fastvideo_core.models.location import is_weight_file
from fastvideo_core.models.lora.experts import Expert, expert_mark, opposite_path

_TRANSFORMER_FOLDERS = ("diffusionmodels", "unet", "checkpoints", "stablediffusion")
# By component, the folders in ComfyUI's models/. Launchers vary their case and underscores, so both are ignored.
_FOLDERS = {
    "transformer": _TRANSFORMER_FOLDERS,
    "vae": ("vae",),
    "text_encoder": ("textencoders", "clip"),
    "connectors": ("textencoders", "clip", "checkpoints"),
    "audio_vae": ("vae", "checkpoints"),
    "vocoder": ("vae", "checkpoints"),
    "image_encoder": ("clipvision",),
}
_DEPTHS = ("*", "*/*", "*/*/*")

_HIGH_OR_LOW = re.compile(r"(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)
_EXPERT_WORD = re.compile(r"(high|low)([\W_]?noise)?|(?<![a-z])[hl]n?(?![a-z])")
_PRECISION_WORD = re.compile(r"(fp|bf|f)(8|16|32)|e4m3(fn)?|e5m2|scaled|i?q\d(_(k|0|1|nl|xs))?(_[sml])?(?![a-z])")


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def models_folder(transformer: Path) -> Path | None:
    """Return ComfyUI's models/ folder, if the transformer lies in it."""
    return next((folder.parent for folder in transformer.parents if _plain(folder.name) in _TRANSFORMER_FOLDERS), None)


def _extra_folders(file: Path) -> list[tuple[str, Path]]:
    """List the folders that ComfyUI's extra_model_paths.yaml adds, each with the name of the folder that it extends."""
    if not file.is_file():
        return []
    folders = []
    try:
        sections = parse_yaml(file.read_text(encoding="utf-8", errors="replace"), str(file)) or {}
        for section in filter(None, sections.values()):
            base = file.parent / os.path.expandvars(os.path.expanduser(section.get("base_path", "")))
            for name, lines in section.items():
                if isinstance(lines, str):
                    folders += [(str(name), Path(os.path.normpath(base / line))) for line in lines.splitlines() if line]
    except (AttributeError, TypeError, OSError):
        raise RequestError(f"Cannot read the folders in {file}. Write it as ComfyUI's example, or remove it.") from None
    return folders


def files_near(transformer: Path, component: str) -> list[Path]:
    """List the weight files in the transformer's own folder, and in ComfyUI's folders for the component."""
    paths = list(transformer.parent.glob("*"))
    root = models_folder(transformer)
    if root:
        named = [(folder.name, folder) for folder in root.glob("*")]
        named += _extra_folders(root.parent / "extra_model_paths.yaml")
        folders = [folder for name, folder in named if _plain(name) in _FOLDERS[component]]
        paths += [path for folder in folders for depth in _DEPTHS for path in folder.glob(depth)]
    files = {path for path in paths if is_weight_file(path.name) and path.is_file()}
    return sorted(path for path in files if not path.name.startswith("."))


def expert_named_by(path: Path) -> Expert | None:
    """Return the expert that a transformer's file name says, or that its folder's name says beyond doubt."""
    in_name = expert_mark(path.stem, exists=lambda _: False)
    if in_name:
        return in_name.expert
    # In a LoRA's name, high_lighting may be its subject. A transformer beside low_lighting is an expert.
    word = _HIGH_OR_LOW.search(path.name)
    if word and path.with_name(opposite_path(path.name, word)).exists():
        return "high" if word[0].lower() == "high" else "low"
    in_folder = expert_mark(path.parent.name, exists=lambda _: False)
    return in_folder.expert if in_folder and in_folder.is_certain else None


def partners(transformer: Path, wanted: Expert) -> list[Path]:
    """List the files that match best as the other expert. Only the expert and the precision may differ in the name."""
    candidates = set(files_near(transformer, "transformer"))
    if expert_mark(transformer.parent.name, exists=lambda _: False):  # such as HighNoise/, beside LowNoise/
        candidates.update(path for path in transformer.parent.parent.glob("*/*") if is_weight_file(path.name))

    def distance(path: Path) -> tuple[bool, bool]:
        return _without(path, _EXPERT_WORD) != _without(transformer, _EXPERT_WORD), path.parent != transformer.parent

    model_name = _without(transformer, _PRECISION_WORD, _EXPERT_WORD)
    matching = [path for path in candidates if _without(path, _PRECISION_WORD, _EXPERT_WORD) == model_name]
    matching = [path for path in matching if expert_named_by(path) == wanted]
    return sorted(path for path in matching if distance(path) == min(map(distance, matching)))


def _without(path: Path, *words: re.Pattern[str]) -> str:
    """Return a file's name in lower case, without these words and without punctuation."""
    name = path.stem.lower()
    for word in words:
        name = word.sub("", name)
    return re.sub(r"[\W_]", "", name)
