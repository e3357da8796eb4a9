"""From HDR to SDR, by the formulas of ITU-R BT.2100 and BT.2390."""

import numpy as np
from numpy.typing import NDArray

Colours = NDArray[np.float64]

PQ, HLG = 16, 18  # as H.273 numbers transfers
_PEAK, _WHITE = 1000.0, 203.0  # nits: the brightest that is told apart, and what becomes SDR's white
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_FROM_P3 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]])
_TO_BT709 = {1: np.eye(3), 12: _FROM_P3}  # by H.273's primaries. Any other is taken for BT.2020


def to_sdr(signal: Colours, transfer: int, primaries: int) -> Colours:
    """Map RGB [N, 3] in [0, 1] to BT.709 with gamma 2.4. The largest channel is rolled off, which keeps the hue."""
    nits = _pq_to_nits(signal) if transfer == PQ else _hlg_to_nits(signal)
    nits = (nits @ _TO_BT709.get(primaries, _FROM_BT2020).T).clip(0)
    largest = nits.max(axis=1, keepdims=True).clip(1e-9)
    mapped: Colours = (nits * _rolled_off(largest) / largest / _WHITE).clip(0, 1) ** (1 / 2.4)
    return mapped


def _rolled_off(nits: Colours) -> Colours:
    peak, white = _nits_to_pq(np.array([_PEAK, _WHITE]))
    level, most = (_nits_to_pq(nits) / peak).clip(0, 1), white / peak
    knee = 1.5 * most - 0.5
    t = (level - knee) / (1 - knee)
    spline = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * most
    return _pq_to_nits(np.where(level < knee, level, spline) * peak)


def _pq_to_nits(signal: Colours) -> Colours:
    root = signal ** (1 / _M2)
    nits: Colours = 10000 * ((root - _C1).clip(0) / (_C2 - _C3 * root)) ** (1 / _M1)
    return nits


def _nits_to_pq(nits: Colours) -> Colours:
    power = (nits / 10000) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


def _hlg_to_nits(signal: Colours) -> Colours:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    nits: Colours = _PEAK * scene * (scene @ _BT2020_LUMA)[:, None] ** 0.2  # a system gamma of 1.2
    return nits
