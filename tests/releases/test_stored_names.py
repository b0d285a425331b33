"""Names that are part of stored hashes. If one changed, users would pay for their results again."""

from openvlharness import Scorer
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.custom.scorers import create_scorer


def test_the_ids_of_the_built_in_scorers():
    scorers = [catalogue.find_benchmark(name).scorer for name in catalogue.benchmark_names()]
    assert (create_scorer("auto").id, create_scorer("judge").id) == ("RuleScorer", "JudgeScorer")
    assert {scorer.id for scorer in scorers} == {
        *("Boxes", "Choice", "Count", "Judged", "SpatialChoice", "YesNo"),
        *("ByRow", "ByType", "CvBench", "MindCube", "Omni3d", "OsiBench", "SpatialTree"),
        *("VideoMmeV2", "AppsScorer", "AstScorer", "BoxScorer", "CallScorer", "ExactMatch"),
        *("HopScorer", "LcbScorer", "LetterScorer", "ResolvedScorer"),
        *("Spar", "SparBench", "VsiBench"),
        *("LongDocument", "ShortAnswer"),
    }


def test_a_users_scorer_goes_by_its_own_name_even_if_it_extends_ours():
    assert type("Strict", (type(create_scorer("judge")),), {}).id == "Strict"
    assert type("Renamed", (Scorer,), {"id": "Strict"}).id == "Strict"
