"""Servers that the tests of this package share, because an engine is slow to start."""

import json

import pytest
from tokenizers import Tokenizer

from logitgate.clients import keys
from logitgate.gate.checkpoint import Checkpoint
from tests.support import screens
from tests.support.checks import HostUnderTest
from tests.support.models import EOS
from tests.support.provider import IdentityProvider
from tests.support.servers import (
    API_KEY,
    FORKED,
    SMOL,
    ServerUnderTest,
    make_answer_config,
    make_revise_config,
)

CHUNK = {"max_num_batched_tokens": 64}
# Nine blocks hold a few requests at most, so concurrent requests are preempted repeatedly.
PREEMPTING = CHUNK | {"num_gpu_blocks_override": 10, "scheduler_reserve_full_isl": False}
SCRIPTED = {"logits_processors": ["tests.support.plugins:Script"], "async_scheduling": False}

SAY = "Numbers only, please."
TOOL_RULES = {
    "find": "true",
    "refund": "args.amount > 0 && args.amount <= 100",
    "mail": 'user_said(args.to) && !called.exists(c, c.name == "find")',
}
HISTORY_RULE = '!called.exists(c, c.name in ["find", "bank.find"])'
RULE = 'claims.tenant == "acme" && claims.level >= 3'
CALLERS = {
    "support": {"claims": {"tenant": "acme", "level": 3}},
    "intern": {"claims": {"tenant": "acme", "level": 1}},
    "hasty": {"requests_per_minute": 2},
    "single": {"max_requests": 1},
    "scraper": {"role": "monitor"},
    "inspector": {"role": "auditor"},
}


def get_caller_key(caller):
    return f"the-key-of-the-caller-{caller}"


def build_shared_hosts(dense, screen):
    """Return the configs of hosts that share one engine."""

    def build_host(**fields):
        return make_answer_config(dense, CHUNK, context=1024, **fields)

    return {
        "apis": build_host(tool_parser="hermes"),
        "briefed": build_host(system="Be brief."),
        "screened": build_host(screens=[{"path": str(screen)}], tool_parser="hermes"),
        "last": build_host(screens=[{"path": str(screen), "reads": "last"}]),
        "shadowed": build_host(screens=[{"path": str(screen), "mode": "shadow"}]),
    }


@pytest.fixture(scope="package")
def tiny(
    tmp_path_factory,
    qwen3,
    high_margin_model,
    dense,
    dense_run,
    qwen36,
    qwen36_run,
    numbers_screen,
    reader_source,
    token_screen,
    results_screen,
):
    census = {"logits_processors": ["tests.support.plugins:Census"]}
    revise_config = make_revise_config(
        dense, dense_run, CHUNK | {"dtype": "bfloat16"}, adapter="live"
    )
    lexical_screen = screens.build_passage_screen(
        dense, tmp_path_factory.mktemp("screens") / "worded", skimming=True
    )
    hosts = {
        "qwen3": make_answer_config(qwen3, PREEMPTING | census, context=256),
        "rigged": make_answer_config(
            high_margin_model, {"dtype": "bfloat16"}, reasoning_parser="qwen3"
        ),
        **build_shared_hosts(dense, numbers_screen),
        "skimmed": make_answer_config(
            dense, CHUNK, context=1024, screens=[{"path": str(lexical_screen)}]
        ),
        "unskimmed": make_answer_config(
            dense, CHUNK, context=1024, screens=[{"path": str(lexical_screen), "skim": False}]
        ),
        # `runs_on` and `skim` have no effect on a token screen.
        "tokens": make_answer_config(
            dense,
            CHUNK,
            context=1024,
            screens=[{"path": str(token_screen), "runs_on": "qwen3", "skim": False}],
        ),
        "masking": make_answer_config(
            dense, CHUNK, context=1024, screens=[{"path": str(results_screen), "action": "mask"}]
        ),
        "dense": revise_config,
        "ruled": revise_config | {"rule": RULE},
        "eager": revise_config | {"threshold": -1000},
        "lenient": revise_config | {"threshold": 1000},
        "qwen36": make_revise_config(qwen36, qwen36_run, {"dtype": "bfloat16", "max_num_seqs": 4}),
    }
    reader = screens.make_reader_config(reader_source)
    with ServerUnderTest(
        tmp_path_factory.mktemp("tiny"), env=FORKED, hosts=hosts, reader=reader
    ) as server:
        yield server


@pytest.fixture(scope="package")
def v2(tmp_path_factory, qwen3, dense, dense_run, numbers_screen):
    Checkpoint.fetch(SMOL)
    ngram = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
    hosts = {
        "smol": make_answer_config(SMOL, {"dtype": "bfloat16"}, system="Answer briefly."),
        "qwen3": make_answer_config(qwen3, PREEMPTING, context=256),
        **build_shared_hosts(dense, numbers_screen),
        "drafted": make_answer_config(dense, CHUNK | {"speculative_config": ngram}),
        "dense": make_revise_config(dense, dense_run, CHUNK, adapter="merged"),
    }
    with ServerUnderTest(
        tmp_path_factory.mktemp("v2"), env=FORKED, hosts=hosts, runner="v2"
    ) as server:
        yield server


@pytest.fixture(scope="package")
def scripted(
    tmp_path_factory,
    dense,
    high_margin_model,
    reader_source,
    token_screen,
    answers_screen,
    results_screen,
    numbers_screen,
):
    """Its model writes what `script` says, and every host has the same engine."""

    def build_host(**fields):
        return make_answer_config(dense, SCRIPTED, context=1024, max_tokens=400, **fields)

    questions, answers = {"path": str(token_screen)}, {"path": str(answers_screen)}
    judges = {"screens": [questions, answers], "tool_parser": "hermes", "tools": TOOL_RULES}
    hosts = {
        "hermes": build_host(tool_parser="hermes", tools=TOOL_RULES, keep_denied_days=1),
        "granite": build_host(tool_parser="granite", tools=TOOL_RULES),
        "history": build_host(tool_parser="hermes", tools={"mail": HISTORY_RULE}),
        "trial": build_host(tool_parser="hermes", shadow_tools=TOOL_RULES),
        "silence": build_host(**judges, unread=["context"], keep_denied_days=1),
        "say": build_host(**judges, on_denial={"say": SAY}),
        "error": build_host(**judges, on_denial="error"),
        "watched": build_host(
            screens=[screen | {"mode": "shadow"} for screen in (questions, answers)],
            rule="request.max_tokens != 13",
            keep_denied_days=1,
        ),
        "results": build_host(screens=[{"path": str(results_screen)}], tool_parser="hermes"),
        "passages": build_host(screens=[{"path": str(numbers_screen)}]),
        "other": make_answer_config(
            high_margin_model, screens=[{"path": str(numbers_screen), "runs_on": "trial"}]
        ),
    }
    reader = screens.make_reader_config(reader_source)
    with ServerUnderTest(
        tmp_path_factory.mktemp("scripted"), env=FORKED, hosts=hosts, reader=reader
    ) as server:
        yield server


@pytest.fixture
def script(scripted, dense):
    """Yield a function that takes each choice's text, or its pieces to tokenize separately."""
    tokenizer = Tokenizer.from_file(str(dense / "tokenizer.json"))

    def write_script(*texts):
        piece_lists = ([text] if isinstance(text, str) else text for text in texts)
        ids = [
            [i for piece in pieces for i in tokenizer.encode(piece).ids] + [EOS]
            for pieces in piece_lists
        ]
        scripted.script.write_text(json.dumps(ids))
        return ids

    yield write_script
    scripted.script.unlink(missing_ok=True)


@pytest.fixture(scope="package")
def issuers(tmp_path_factory):
    """Two trusted keys, as during a rotation, and one that the server does not know."""
    paths = [tmp_path_factory.mktemp("issuer") / "key.pem" for _ in range(3)]
    for path in paths:
        keys.create_key_pair(path)
    return paths


@pytest.fixture(scope="package")
def provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.fixture(scope="package")
def secure(tmp_path_factory, dense, issuers, provider):
    def build_host(**fields):
        return make_answer_config(dense, {"max_num_seqs": 8}, context=4096, **fields)

    hosts = {
        "signed": build_host(condition="signed"),
        "required": build_host(condition="required", max_requests=2),
        "open": build_host(),
        "acme": build_host(rule=RULE),
    }
    with ServerUnderTest(
        tmp_path_factory.mktemp("secure"),
        hosts=hosts,
        api_keys=[API_KEY],
        callers={name: fields | {"key": get_caller_key(name)} for name, fields in CALLERS.items()},
        issuers=[provider.config],
        grant_keys=[str(path.with_suffix(".pub")) for path in issuers[:2]],
    ) as server:
        yield server


@pytest.fixture
def target(request):
    """Parametrized with `server/host`."""
    server, name = request.param.split("/")
    return HostUnderTest(request.getfixturevalue(server), name)
