from fastvideo_core.config.settings import Location
from fastvideo_core.models.families.settings import ModelPath, ModelSettings, Wishes
from fastvideo_core.models.variants import RACE


class DoctorSettings(ModelSettings):
    """What `fvflow doctor` tries."""

    heading = "Checks"
    main_flags = ("model_path", "output_dir")

    model_path: ModelPath = "tiny"
    """The model to try. It is downloaded if need be. The tiny one proves the machine, but says little of its speed."""
    output_dir: Location | None = None
    """Also try this folder or URL. Nothing is left there."""
    variants: Wishes = (RACE,)
    """race tries every variant anew. stock, or a pin such as training=stock, leaves races out."""
