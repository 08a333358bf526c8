"""The sizes past which input is refused, before anything is allocated for it."""

MAX_FILE_PIXELS = 170_000_000
MAX_PATCH_PIXELS = 256 * 256
#: For methods that keep a D × D matrix. At this size it takes 1 GiB.
MAX_COVARIANCE_FEATURES = 16_384
MAX_FEATURES = 1_000_000
#: Of a sparse matrix, which is made dense: 4 GiB as float64.
MAX_SPARSE_CELLS = 1 << 29
#: Of a table that is held whole: 2 GiB as float64.
MAX_TABLE_CELLS = 1 << 28
MAX_CLASSES = 10_000
#: Squares of features, summed over a long stream, must fit a float32.
MAX_MAGNITUDE = 1e14
MAX_WEIGHT = 1e9
#: Of the images that a backbone adapts on, which are held at once: 1,365 colour photos of 256 × 256.
MAX_ADAPTATION_VALUES = 1 << 28
#: Bytes of the caches on disk.
MAX_FEATURE_CACHE, MAX_COMPILATION_CACHE = 4 << 30, 1 << 30
#: The samples of a smaller class can be solved for from its mean, the scatter and the ranges.
FEWEST_TO_HIDE = 10
#: Images up to this side keep their size and get the patches backbone. Larger ones count as photographs.
SMALL_SIDE = 64


def check_limit(count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}: {advice}")


def check_classes(count: int) -> None:
    check_limit(count, MAX_CLASSES, "classes", "check that the labels are classes, not ids")


def check_covariance(features: int) -> None:
    check_limit(features, MAX_COVARIANCE_FEATURES, "features", "use a backbone, or reduce the dimension")
