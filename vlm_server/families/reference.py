"""What `verify` must know of a family in order to compare it with transformers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.config import DecoderConfig

INPUT, OUTPUT = "<first argument>", "<result>"


class Tap(NamedTuple):
    """A value that our model passes to `ops.tap`, and where transformers has the same value."""

    name: str
    module: str  # a path inside transformers' decoder or vision tower; "" is that model itself
    value: str  # INPUT, OUTPUT, or the name of an argument of the module's `forward`
    item: int | None = None  # the index to take, if the value is a list
    is_rotary: bool = False  # the value is a (cos, sin) pair, and is float32 under any settings
    needs_media: bool = False  # it is compared only for prompts with an image or a video
    is_tail: bool = False  # we compute it only for the rows whose logits are wanted


class Normal(NamedTuple):
    mean: float
    std: float


@dataclass(frozen=True)
class Reference:
    """Describes transformers' usual layout. A family subclasses it and overrides what differs."""

    checkpoint: Checkpoint
    decoder: DecoderConfig
    vision: VisionConfig | None

    # Module paths, inside a decoder layer, the vision tower and a vision block.
    decoder_mlp_norm: ClassVar[str] = "post_attention_layernorm"
    vision_blocks: ClassVar[str] = "blocks"
    vision_mlp_norm: ClassVar[str] = "norm2"
    has_vision_rotary: ClassVar[bool] = True
    # The keys of `vision_config` that hold the blocks' width and the features' width.
    vision_hidden_size_key: ClassVar[str] = "hidden_size"
    vision_output_size_key: ClassVar[str] = "out_hidden_size"
    # Replacements for names that the processor's module imports from packages we do not install.
    processor_imports: ClassVar[Mapping[str, object]] = {}
    # The named special tokens that the processor needs, for a tokenizer that `verify` makes up.
    processor_tokens: ClassVar[Mapping[str, str]] = {}
    # The names of the decoder's modules, besides routers, that `--quantization` leaves as they are.
    unquantized_modules: ClassVar[tuple[str, ...]] = ()

    @property
    def num_layers(self) -> int:
        return len(self.decoder.spec().layers)

    def decoder_taps(self) -> Iterator[Tap]:
        """Yields the decoder's taps in the order in which they are computed."""
        yield Tap("decoder rotary angles", "layers.0", "position_embeddings", is_rotary=True)
        yield Tap("embeddings", "layers.0", INPUT)
        for index, layer in enumerate(self.decoder.spec().layers):
            yield from (tap._replace(is_tail=layer.is_tail) for tap in self.layer_taps(index))

    def layer_taps(self, index: int) -> Iterator[Tap]:
        """Yields the taps of one decoder layer: the residual stream after each sublayer."""
        layer = f"layers.{index}"
        yield Tap(f"decoder layer {index} attention", f"{layer}.{self.decoder_mlp_norm}", INPUT)
        yield Tap(f"decoder layer {index} MLP", layer, OUTPUT)

    def positions_tap(self) -> Tap:
        """Says where transformers' decoder has the position ids. Ours come from the scheduler."""
        return Tap("positions", "rotary_emb", "position_ids")

    def window_mask_tap(self) -> Tap | None:
        """Says where transformers has a sliding layer's attention mask, if there is such a layer.

        Ours is the batch's key bounds. They are compared exactly, because one key more or less in
        a long window moves the layer's result less than rounding does.
        """
        return None

    def vision_taps(self) -> Iterator[Tap]:
        """Yields the vision tower's taps in the order in which they are computed."""
        first = f"{self.vision_blocks}.0"
        yield Tap("patch embedding", first, INPUT)
        if self.has_vision_rotary:
            yield Tap("vision rotary angles", first, "position_embeddings", is_rotary=True)
        for index in range(len(self.vision.spec().layers) if self.vision else 0):
            block = f"{self.vision_blocks}.{index}"
            yield Tap(f"vision block {index} attention", f"{block}.{self.vision_mlp_norm}", INPUT)
            yield Tap(f"vision block {index} MLP", block, OUTPUT)

    def extra_feature_taps(self) -> Iterator[Tap]:
        """Yields a tap for each vision feature map beyond the first, such as deepstack's."""
        yield from ()

    def tower_rows(self, x: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        """Puts a value of transformers' tower into our row order: [patches, width]."""
        return x.reshape(-1, x.shape[-1])

    def pixel_rows(self, pixel_values: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        """Puts transformers' pixel values into our layout: [patches, values per patch]."""
        return pixel_values

    def processor_type(self, for_video: bool) -> str:
        """Names the model type whose processor classes transformers uses for this checkpoint."""
        return str(self.checkpoint.json("config.json")["model_type"])

    def video_processor_config(self) -> dict[str, Any]:
        """Gives the config of transformers' video processor, with any defaults that we add."""
        saved = self.checkpoint.processor("video", optional=True)
        return saved or self.checkpoint.processor("image")

    def shrunk_text_config(self) -> dict[str, Any]:
        """Returns overrides for the small decoder config that `verify --random-weights` builds."""
        return {}

    def shrunk_vision_config(self) -> dict[str, Any]:
        """Returns overrides for the small `vision_config` that `verify --random-weights` builds."""
        return {}

    def random_distribution(self, name: str) -> Normal | None:
        """Says how `--random-weights` draws a weight or a buffer of transformers' model.

        With None, a weight is drawn by its shape, and a buffer keeps its initial value.
        """
        return None
