"""Names that are part of stored hashes. If one changed, users would pay for their results again."""

from openvlharness import Scorer
from openvlharness.backends.cache import CachedProvider
from openvlharness.benchmarks import benchmark
from openvlharness.benchmarks.custom.scorers import create_scorer
from openvlharness.bootstrap.backends import CACHE_WRAPPERS


def test_the_ids_of_the_built_in_scorers():
    scorers = [benchmark.find_benchmark(name).scorer for name in benchmark.benchmark_names()]
    assert (create_scorer("auto").id, create_scorer("judge").id) == ("RuleScorer", "JudgeScorer")
    assert {scorer.id for scorer in scorers} == {
        *("Boxes", "Choice", "Count", "Judged", "SpatialChoice", "YesNo"),
        *("ByRow", "ByType", "CvBench", "MindCube", "Omni3d", "OsiBench", "SpatialTree"),
        *("VideoMmeV2", "AppsScorer", "AstScorer", "BoxScorer", "CallScorer", "ExactMatch"),
        *("HopScorer", "LcbScorer", "LetterScorer", "ResolvedScorer"),
        *("Spar", "SparBench", "VsiBench"),
    }


def test_a_users_scorer_goes_by_its_own_name_even_if_it_extends_ours():
    assert type("Strict", (type(create_scorer("judge")),), {}).id == "Strict"
    assert type("Renamed", (Scorer,), {"id": "Strict"}).id == "Strict"


def test_the_prefixes_of_cache_keys():
    assert {key: wrapper.key_prefix for key, wrapper in CACHE_WRAPPERS.items()} == {
        "grounding": "CachedDetector",
        "masks": "CachedSegmenter",
        "ocr": "CachedReader",
        "depth": "CachedDepth",
        "camera_pose": "CachedPoses",
        "outlines": "CachedOutliner",
        "tracking": "CachedTracker",
        "reconstruct": "CachedReconstructor",
    }
    web = {provider.key_prefix for provider in CachedProvider.__subclasses__()}
    assert web == {"KeptSearches", "KeptLookalikes", "KeptPages"}
