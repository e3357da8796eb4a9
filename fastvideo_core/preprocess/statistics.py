"""Latent statistics of a dataset, and whether they look like those of the model's own training data."""

from collections.abc import Sequence
from statistics import fmean

from fastvideo_core.dataset.manifest import LatentStatistics
from fastvideo_core.dataset.metadata_files import Index


def latent_statistics(indexes: Sequence[Index]) -> LatentStatistics | None:
    indexes = [index for index in indexes if index.latent_count]
    if not (count := sum(index.latent_count for index in indexes)):
        return None
    means = [sum(channel) / count for channel in zip(*(index.latent_sums for index in indexes), strict=True)]
    squares = [sum(channel) / count for channel in zip(*(index.latent_squares for index in indexes), strict=True)]
    variances = [square - mean**2 for mean, square in zip(means, squares, strict=True)]
    return LatentStatistics(mean=[round(mean, 6) for mean in means], variance=[round(each, 6) for each in variances])


def health_warning(statistics: LatentStatistics) -> str | None:
    mean = fmean(statistics.mean)
    variance = fmean(statistics.variance) + fmean((each - mean) ** 2 for each in statistics.mean)
    outliers = [channel for channel, each in enumerate(statistics.variance) if not 0.1 < each < 5]
    if abs(mean) < 0.2 and abs(variance - 1) <= 0.2 and not outliers:
        return None
    channels = f", and the variance of channels {outliers} is outside (0.1, 5)" if outliers else ""
    return (
        f"The normalised latents have mean {mean:.2f} and variance {variance:.2f}{channels}; healthy ones are within "
        "0.2 of 0 and 1. A few similar clips can do that. In a varied dataset, check the VAE and its config."
    )
