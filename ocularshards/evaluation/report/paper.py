"""The EERs in percent of arXiv 2510.26294, Tables 2 and 3, by cosine and then by χ²."""

from collections.abc import Sequence

from ocularshards.evaluation.protocols.ufpr import AS_LISTED
from ocularshards.evaluation.results import Result

CAPTION = "Its ocular networks were trained on 1,907,572 crops of VGGFace2's 8,631 identities."
COLUMNS = {"pose": ("frontal", "three-quarter", "cross", "all"), "ufpr": (f"{AS_LISTED}, mean",)}
EERS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "pose": {
        "SqueezeNet, scratch": (15.02, 15.87, 15.86, 15.79, 13.80, 15.31, 14.97, 14.96),
        "SqueezeNet, ImageNet (χ² as printed, the same as above)": (
            14.21,
            15.46,
            15.23,
            15.15,
            13.80,
            15.31,
            14.97,
            14.96,
        ),
        "SqueezeNet, face": (13.47, 15.62, 15.04, 14.95, 13.07, 15.67, 14.69, 14.80),
        "MobileNetV2, scratch": (10.59, 12.05, 11.80, 11.66, 10.66, 12.07, 11.76, 11.66),
        "MobileNetV2, ImageNet": (8.93, 10.85, 10.23, 10.13, 8.56, 10.35, 9.72, 9.70),
        "MobileNetV2, face": (9.74, 11.59, 11.02, 10.94, 9.77, 11.76, 11.09, 11.00),
        "ResNet50, scratch": (9.09, 10.10, 10.00, 9.85, 8.66, 9.71, 9.53, 9.41),
        "ResNet50, ImageNet": (9.80, 11.14, 10.79, 10.68, 8.75, 10.10, 9.68, 9.62),
        "ResNet50, face": (10.46, 12.05, 11.87, 11.66, 10.40, 12.02, 11.75, 11.56),
        "MobileNetV2 (ImageNet) + ResNet50 (scratch), a = 0.4": (None, None, None, None, 7.99, 9.27, 8.85, 8.83),
        "MobileNetV2 + ResNet50, ImageNet, a = 0.5": (None, None, None, None, 8.10, 9.63, 9.07, 9.04),
        # Whole faces, which the paper quotes from earlier work.
        "Whole face: SqueezeNet": (None, None, None, None, 6.39, 5.47, 6.09, None),
        "Whole face: ResNet50ft": (None, None, None, None, 4.14, 3.13, 3.68, None),
        "Whole face: SENet50ft": (None, None, None, None, 3.86, 2.87, 3.36, None),
        "Whole face: MobileNetV2": (3.69, 2.91, 3.33, None, None, None, None, None),
        "Whole face: ResNet50": (3.93, 3.01, 3.51, None, None, None, None, None),
        "Whole face: MobileNetV2 + ResNet50": (3.53, 2.70, 3.13, None, None, None, None, None),
    },
    "ufpr": {
        "SqueezeNet, scratch": (2.57, 2.47),
        "SqueezeNet, ImageNet": (2.13, 2.07),
        "SqueezeNet, face": (3.05, 2.80),
        "MobileNetV2, scratch": (1.98, 1.92),
        "MobileNetV2, ImageNet": (1.53, 1.49),
        "MobileNetV2, face": (1.98, 1.90),
        "ResNet50, scratch": (2.00, 1.90),
        "ResNet50, ImageNet": (1.47, 1.41),
        "ResNet50, face": (1.94, 1.85),
        "MobileNetV2 + ResNet50, ImageNet, a = 0.4": (None, 1.27),
    },
}
_COUNTS = {
    "pose": {"frontal": (16_560, 135_056), "three-quarter": (16_560, 135_056), "cross": (36_800, 135_056)},
    "ufpr": {f"{AS_LISTED}, fold {fold}": (78_540, 4_190_670) for fold in (1, 2, 3)},
}


def is_complete(protocol: str, results: Sequence[Result]) -> bool:
    """Whether some model was scored on exactly the paper's pairs."""
    scored = {(result.model, result.subset): result.counts for result in results}
    return protocol in _COUNTS and any(
        all(scored.get((model, subset)) == counts for subset, counts in _COUNTS[protocol].items())
        for model, _ in scored
    )
