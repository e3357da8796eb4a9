"""Describes a model to ComfyUI and to model sites: its published names and files, and the nodes that run it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastvideo_core.media.probe import Window
from fastvideo_core.models.geometry import Geometry

_COLUMN_WIDTH = 440
_NODE_WIDTH = 400
_ROW_HEIGHT = 26  # of one input or widget
_TEXT_HEIGHT = 200  # of a box for several lines of text
_GAP = 70
_NODES_WITH_TEXT_BOX = ("CLIPTextEncode", "Note", "LoadImage")


class ComfyFile(NamedTuple):
    """A file that a workflow loads."""

    name: str
    folder: str  # within ComfyUI's models/
    url: str | None = None  # ComfyUI offers to download a missing file from here

    @classmethod
    def on_hub(cls, repository: str, path: str, folder: str) -> "ComfyFile":
        return cls(path.rpartition("/")[2], folder, f"https://huggingface.co/{repository}/resolve/main/{path}")


@dataclass(frozen=True)
class PublishedModel:
    """The published model whose architecture a model has, as other programs know it."""

    title: str
    architecture: str  # for modelspec.architecture. SwarmUI's ids are used, since it tells models apart by them
    lora_architecture: str
    implementation: str  # the address of the authors' code
    hub_id: str | None = None
    files: Mapping[str, ComfyFile] = field(default_factory=dict)  # by component, as ComfyUI's own templates name them


class Output(NamedTuple):
    """One output of a node."""

    node: int
    slot: int
    type: str


class Graph:
    """A workflow in the format of ComfyUI's editor. Each node is placed to the right of its inputs."""

    def __init__(self) -> None:
        self.files: list[ComfyFile] = []  # those that the nodes load
        self._nodes: list[dict[str, Any]] = []
        self._links: list[list[Any]] = []
        self._column_heights = Counter[int]()

    def add(self, kind: str, output: str, *widgets: Any, title: str = "", **inputs: Output) -> Output:
        """Add a node and return its first output. The arguments are those of `add_with_outputs`."""
        return self.add_with_outputs(kind, [output], *widgets, title=title, **inputs)[0]

    def add_with_outputs(
        self, kind: str, outputs: list[str], *widgets: Any, title: str = "", **inputs: Output
    ) -> list[Output]:
        """Add a node with outputs of these types. Give its widgets' values and its inputs in the node's own order."""
        number = len(self._nodes) + 1
        files = [widget for widget in widgets if isinstance(widget, ComfyFile)]
        self.files += [file for file in files if file not in self.files]
        downloads = [{"name": file.name, "url": file.url, "directory": file.folder} for file in files if file.url]

        height = _ROW_HEIGHT * (1 + len(widgets) + max(len(inputs), len(outputs)))
        if kind in _NODES_WITH_TEXT_BOX:
            height += _TEXT_HEIGHT
        left = max((self._nodes[source.node - 1]["pos"][0] + _COLUMN_WIDTH for source in inputs.values()), default=0)
        top = self._column_heights[left]
        self._column_heights[left] += height + _GAP

        node = {
            "id": number,
            "type": kind,
            "pos": [left, top],
            "size": [_NODE_WIDTH, height],
            "flags": {},
            "order": number - 1,
            "mode": 0,
            "inputs": [self._link(source, number, slot, name) for slot, (name, source) in enumerate(inputs.items())],
            "outputs": [{"name": type, "type": type, "links": []} for type in outputs],
            "properties": {"models": downloads} if downloads else {},
            "widgets_values": [widget.name if isinstance(widget, ComfyFile) else widget for widget in widgets],
        }
        if title:
            node["title"] = title
        self._nodes.append(node)
        return [Output(number, slot, type) for slot, type in enumerate(outputs)]

    def load_image(self, title: str) -> Output:
        return self.add_with_outputs("LoadImage", ["IMAGE", "MASK"], "example.png", "image", title=title)[0]

    def load_transformer(self, file: ComfyFile) -> Output:
        if file.name.endswith(".gguf"):  # a node of the extension ComfyUI-GGUF
            return self.add("UnetLoaderGGUF", "MODEL", file)
        return self.add("UNETLoader", "MODEL", file, "default")

    def as_json(self) -> dict[str, Any]:
        counts = {"last_node_id": len(self._nodes), "last_link_id": len(self._links)}
        return counts | {"nodes": self._nodes, "links": self._links, "groups": [], "extra": {}, "version": 0.4}

    def _link(self, source: Output, node: int, slot: int, name: str) -> dict[str, Any]:
        """Link an output to a node's input, and return that input's entry."""
        number = len(self._links) + 1
        self._links.append([number, source.node, source.slot, node, slot, source.type])
        self._nodes[source.node - 1]["outputs"][source.slot]["links"].append(number)
        return {"name": name, "type": source.type, "link": number}


class SamplerInputs(NamedTuple):
    positive: Output
    negative: Output
    latent: Output


class FamilyNodes(ABC):
    """Adds the nodes of a workflow that differ between families. One instance serves one workflow."""

    loads_fine_tunes = True  # whether ComfyUI can load a transformer from its weights alone, under the authors' names
    remark: str | None = None  # how the workflow's sampling differs from fvflow's, for the model card

    def __init__(
        self, graph: Graph, geometry: Geometry, files: Mapping[str, ComfyFile], keyframes: Sequence[int] = ()
    ) -> None:
        self.graph = graph
        self.geometry = geometry
        self.files = files  # by component
        self.keyframes = keyframes  # the frames after the first that get a picture, if the model takes keyframes

    @abstractmethod
    def transformer(self, component: str) -> Output: ...

    @abstractmethod
    def text_encoder(self) -> Output: ...

    def with_shift(self, transformer: Output, shift: float) -> Output:
        """Give a transformer the flow shift, if `sigmas` reads it from there."""
        return transformer

    @abstractmethod
    def sigmas(self, transformer: Output, steps: int, shift: float) -> Output:
        """Add the noise levels of `Family.noise_levels`."""

    @abstractmethod
    def sampler_inputs(self, positive: Output, negative: Output, size: Window, images: int) -> SamplerInputs:
        """Add the empty latents and the conditions. `images` is 1 for a first frame, and 2 for a last one too."""

    @abstractmethod
    def video(self, latent: Output, fps: float) -> Output:
        """Decode the sampled latents to a video."""
