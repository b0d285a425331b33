"""Role sets, a user's own teams, and prompts files."""

import pytest
import yaml

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError
from openvlharness.config.documents import read_prompts, write_prompts
from openvlharness.config.team import BUILTIN_ROLE_SETS, TeamSection, resolve_team
from tests.support.providers import text_of
from tests.support.teams import tools_of
from tests.test_docs import find_example

# In the order of the largest team. * is in the team of 4, and + only in that of 10.
CODE = (
    "requirements_parser analyzer* algorithm_designer coder* complexity_analyzer+ "
    "edge_case_thinker tester* debugger* optimizer+ code_reviewer",
    "coder debugger",
)
STAGES = {
    "gpqa": (
        "question_clarifier analyzer* domain_expert evidence_gatherer+ solver* "
        "alternative_explorer critic* consistency_checker confidence_reporter+ verifier*",
        "solver verifier",
    ),
    "math": (
        "problem_reader decomposer* algebraist unit_normalizer+ computer* arithmetic_checker "
        "checker* alternative_solver simplifier+ verifier*",
        "computer verifier",
    ),
    "hotpotqa": (
        "query_decomposer planner* searcher entity_disambiguator+ retriever* evidence_filter "
        "reasoner* citation_compiler writer* answer_simplifier+",
        "retriever writer",
    ),
    "lcb": CODE,
    "apps": CODE,
    "bfcl": (
        "intent_extractor disambiguator+ analyzer* schema_indexer inspector* arg_planner "
        "value_enricher+ caller* type_validator verifier*",
        "caller verifier",
    ),
    "swe": (
        "issue_parser investigator* root_cause_analyzer planner* patcher* test_designer+ "
        "patch_reviewer tester* regression_checker commit_summarizer+",
        "investigator patcher",
    ),
}
# The one worker at size 2, and those that have joined at 4, 8 and 10.
CODERS = "coder analyzer tester design edge_case debug review complexity_analyzer optimizer"
WORKERS = {
    "gpqa": "solver analyzer verifier domain_expert alternative_solver critic consistency_check "
    "evidence_gatherer confidence_reporter",
    "math": "computation decomposer verifier problem_reader algebraist arithmetic_check "
    "alternative_solver unit_normalizer simplifier",
    "hotpotqa": "retriever reasoner writer query_decomposer searcher evidence_filter citation "
    "entity_disambiguator answer_simplifier",
    "lcb": CODERS,
    "apps": CODERS,
    "bfcl": "caller inspector validator intent schema_indexer arg_planner type_check "
    "disambiguator value_enricher",
    "swe": "patcher navigator tester issue_parser root_cause patch_review regression_check "
    "test_designer commit_summarizer",
}
TOPOLOGIES = ("single", "independent", "sequential", "centralized", "decentralized")


def resolve_members(roles, topology, size):
    return list(resolve_team(TeamSection(topology=topology, size=size, roles=roles)).members)


@pytest.mark.parametrize("task", STAGES)
def test_the_published_roles_at_the_published_sizes(task):
    stages, pair = (text.split() for text in STAGES[task])
    by_size = {
        2: pair,
        4: [stage for stage in stages if "*" in stage],
        8: [stage for stage in stages if "+" not in stage],
        10: stages,
    }
    for size, expected in by_size.items():
        assert resolve_members(task, "sequential", size) == [
            stage.strip("*+") for stage in expected
        ]
        manager, *workers = resolve_members(task, "centralized", size)
        wanted = {f"{name}_worker" for name in WORKERS[task].split()[: size - 1]}
        assert (manager, set(workers)) == ("manager", wanted)


@pytest.mark.parametrize("roles", BUILTIN_ROLE_SETS)
def test_every_set_fills_any_size(roles):
    for topology in TOPOLOGIES[1:]:
        assert [len(resolve_members(roles, topology, size)) for size in (1, 5, 23)] == [1, 5, 23]


def test_each_role_has_its_own_model_strategy_and_tools(provider, runtime, tmp_path):
    small, large = provider("It is red."), provider("<answer>red</answer>")
    (file := tmp_path / "team.yaml").write_text(f"""
agent: {{model_service: small}}
services:
  models:
    small: {{name: s, base: "{small.url}"}}
    large: {{name: l, base: "{large.url}"}}
capabilities:
  tools: {{zoom: , coding: }}
team:
  topology: sequential
  roles:
    looker: {{prompt: "Look for ${{PRICE}} signs.", tools: [zoom], task: "Describe: {{question}}"}}
    judge: {{prompt: Decide., model: large, strategy: direct}}
""")
    assert build_agent(file, runtime=runtime).ask("Which colour?").text == "red"
    [first], [last] = small.requests, large.requests
    assert (tools_of(first), tools_of(last)) == (["Zoom_In_Tool"], [])
    assert all(said in text_of(first) for said in ("Look for ${PRICE} signs.", "Describe:"))
    assert all(said in text_of(last) for said in ("Decide.", "From looker\nIt is red."))


def test_a_set_extends_a_built_in_one(provider, agent_for, tmp_path):
    (file := tmp_path / "roles.yaml").write_text("extends: math\nroles: {verifier: Doubt it.}")
    server = provider("<answer>1</answer>")
    agent_for(server, {"team": {"topology": "sequential", "size": 2, "roles": str(file)}}).ask("?")
    assert ["Doubt it." in text_of(body) for body in server.requests] == [False, True]
    assert all("competition problem" in text_of(body) for body in server.requests)


@pytest.mark.parametrize(
    ("team", "message"),
    [
        ({"roles": "gpqq"}, "no role set is called 'gpqq'; did you mean 'gpqa'"),
        ({"roles": ["planner", "verifer"]}, "'verifer' is not a built-in one; give it a prompt"),
        (
            {"roles": {"roles": {"writer": "x"}, "sequential": {"members": ["writr"]}}},
            "no role is called 'writr'; did you mean 'writer'",
        ),
        ({"roles": {"a": {"prompt": "x", "tools": "zom"}}}, "role a: there is no tool 'zom'; did"),
        ({"roles": {"a": {"prompt": "x", "tools": "ocr"}}}, "ocr is not among the configured"),
        ({"roles": {"a": {"prompt": "x", "model": "big"}}}, "'big' is not in services.models"),
        ({"roles": {"a": {"promt": "x"}}}, "did you mean 'prompt'"),
        ({"roles": {"a": {"prompt": "x", "task": "Go"}}}, "write {question} once"),
        ({"roles": {"a b": "x"}}, "a b"),
        ({"roles": {"format_version": 2}}, "needs a newer openvlharness"),
        ({"roles": "nowhere.yaml"}, "no such file"),
        ({"prompts": {"verifer": "x"}}, "unknown role 'verifer'; did you mean 'verifier'"),
        ({"prompts": {"manager": "x"}}, "none of the prompts is for this team"),
        ({"prompts": {"verifier": " "}}, "the prompt is empty"),
        ({"off": "critc"}, "did you mean 'critic'"),
        ({"size": 0}, "team.size"),
        ({"topology": "star"}, "team.topology"),
    ],
)
def test_invalid_roles_fail_before_any_request(provider, agent_for, team, message):
    server = provider("")
    with pytest.raises(ConfigError) as raised:
        agent_for(server, {"team": {"topology": "sequential", **team}})
    assert message in str(raised.value)
    assert not server.received


@pytest.mark.parametrize("name", ["prompts.yaml", "prompts.json"])
def test_prompts_come_back_as_they_were_written(tmp_path, name):
    prompts = {
        "a": " Two\n\n  lines: ${x} #1\n",
        "no": "no",
        "c": "é\xa0😀\u2028\t" * 40,
        "d": "1.10",
    }
    write_prompts(tmp_path / name, prompts, {"gain": 0.5})
    assert read_prompts(tmp_path / name) == prompts


def test_a_prompts_file_of_version_1_opens(tmp_path):
    (file := tmp_path / "p.yaml").write_text("format_version: 1\nprompts:\n  solver: Think.\n")
    assert read_prompts(file) == {"solver": "Think."}


def test_a_folder_of_published_prompts_leaves_the_contract_in_place(provider, agent_for, tmp_path):
    for role in ("manager", "manager_r8", "critic_worker", "evidence_gatherer_worker"):
        (tmp_path / f"{role}.txt").write_text(f"Be {role}.\n", "utf-8-sig")
    server = provider("<answer>1</answer>\nTERMINATE")
    config = {"team": {"topology": "centralized", "roles": "gpqa"}}
    for size, manager in ((4, "manager"), (8, "manager_r8")):
        agent_for(server, config, team_size=size, prompts=tmp_path).ask("?")
        system = server.requests[-1]["messages"][0]["content"]
        assert system.startswith(f"Be {manager}.\n")
        assert "A program reads your answer" in system


def test_the_documented_team_runs(provider, runtime):
    small, large = provider("Seen."), provider("<answer>3</answer>")
    written = find_example("guides/teams.md", "yaml").replace("http://127.0.0.1:8000", small.url)
    config = yaml.safe_load(written.replace("http://127.0.0.1:8001", large.url))
    assert build_agent(config, runtime=runtime).ask("How many?").text == "3"
    assert (len(small.requests), len(large.requests)) == (2, 1)
